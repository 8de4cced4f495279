"""What `odeformer fit --help` prints. It is plain text, so that nobody waits for torch."""

HELP = """\
usage: odeformer fit --model TASK --data DATA [flags]

Train a model into a run folder. For example:

  odeformer fit --model LanguageModeling --data TextCorpus \\
    --data.path book.txt --trainer.max_steps 5000 --out runs/book

  TASK                     DATA
  ImageClassification      ImageFolder, Digits, FashionMNIST, CIFAR10, CIFAR100
  LanguageModeling         TextCorpus
  MaskedLanguageModeling   TextCorpus
  TextClassification       LabelledText
  Translation              ParallelText
  Reasoning                Puzzles, Graphs, Sudoku, Mazes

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

Reasoning (by default, short trials choose the first two):
  --model.layout NAME           cells, free or ends: where the answer is written
  --model.reach NAME            near for any size, or all to attend too
  --model.answers many          if an input has several right answers
  --check MODULE.FUNCTION       your function(problem, output): is it right?

training:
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
  --print_config                print the settings, and do not train"""

MORE_HELP = f"""{HELP}

distilling:
  --teacher RUN                 a run whose predictions to learn from
  --teacher_share SHARE         their share of the objective (default: 0.5)"""
