"""What `odeformer fit --help` prints. It is plain text, so that nobody waits for torch."""

from odeformer.tasks.table import TASKS

_TASKS = "\n".join(f"  {name:<24} {', '.join(entry.data)}" for name, entry in TASKS.items())
_OF_TASKS = "".join(f"{entry.help}\n\n" for entry in TASKS.values() if entry.help)

HELP = f"""\
usage: odeformer fit --model TASK --data DATA [flags]

Train a model into a run folder. For example:

  odeformer fit --model LanguageModeling --data TextCorpus \\
    --data.path book.txt --trainer.max_steps 5000 --out runs/book

  TASK                     DATA
{_TASKS}

Either may also be the import path of your own class.

the run:
  --out RUN                     the run folder (default: a new one under runs/)
  --resume                      go on with the run in --out
  --overwrite                   replace the run, or files of its names, in --out
  --init RUN                    start from the weights of another run
  --config FILE                 read these settings from YAML or JSON
  --seed_everything N           default: 0

the data:
  --data.path PATH              your file or folder
  --data.batch_size N           examples in a batch, on each device

the model (the defaults depend on the task):
  --model.dim N                 the width
  --model.heads N               attention heads
  --model.depth N               the length of the solve; by default its steps
  --model.weight_sets N         sets of weights along the depth (default: 1)
  --model.solver.method NAME    euler (default), leapfrog, rk4, dopri5, ...
  --model.solver.gradient MODE  backprop (default); adjoint for constant memory;
                                checkpoint, reversible, backsolve
  --model.elastic_steps [A,B]   train at A to B steps, to pick the compute later

{_OF_TASKS}training:
  --model.lr RATE               the peak learning rate
  --model.compile true          compile the field
  --trainer.max_steps N         how long to train, in updates
  --trainer.max_epochs N        or in epochs (default: the task's usual length)
  --trainer.precision NAME      32-true (default), bf16-mixed, 16-mixed
  --trainer.devices N           how many GPUs or processes

more:
  --model.help TASK             every setting of a task
  --data.help DATA              every setting of the data
  --help_all                    the other flags, with Lightning's --trainer.*
  --print_config                print the settings, and do not train;
                                with =skip_default, only those that differ"""

MORE_HELP = f"""{HELP}

as in any LightningCLI:
  --optimizer NAME              one of torch's in place of the task's, with --optimizer.*
  --lr_scheduler NAME           likewise, stepped after each epoch, with --lr_scheduler.*
  --ckpt_path FILE              go on from this checkpoint

with --init from a model that was saved on another machine:
  --new_data true               it trained on none of this data

distilling:
  --teacher RUN                 a run whose predictions to learn from
  --teacher_share SHARE         their share of the objective (default: 0.5)"""
