import lightning
import pytest
import sacrebleu
import torch
from helpers import QUIET
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of


@pytest.mark.parametrize(("weights", "wanted"), [(None, 0.1), ("balanced", 0.5), ([1, 3], 0.25)])
def test_class_weights_set_the_answer_where_the_input_says_nothing(weights, wanted):
    ids, labels = torch.ones(20, 1, dtype=torch.long), (torch.arange(20) < 2).long()
    settings = {"dim": 8, "depth": 1, "dropout": 0, "lr": 0.03, "weight_decay": 0}
    task = of.TextClassification(2, 4, 2, class_weights=weights, **settings)
    lightning.Trainer(max_epochs=80, **QUIET).fit(task, DataLoader(TensorDataset(ids, labels), 20))
    assert task(ids[:1]).softmax(1)[0, 1].item() == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "rmse"}, "accuracy, f1, auroc, loss"),
        ({"class_weights": [1]}, "list of 2"),
        ({"labels": "numbers"}, "num_classes must be 1"),
    ],
)
def test_settings_that_do_not_suit_the_labels_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        of.TextClassification(2, 4, 2, **settings)


@pytest.mark.parametrize(
    ("wanted", "found", "words"),
    [
        ("我今天很喜欢这只小猫", "我今天很喜欢那只小狗", "zh"),
        ("わたしはねこがとてもすきです", "わたしはいぬがとてもすきです", "char"),
        ("the old dog runs far away", "the old dog runs far off", "13a"),
    ],
)
def test_bleu_counts_the_words_of_the_targets_language(tmp_path, wanted, found, words):
    for part in ("train", "valid"):
        (tmp_path / f"{part}.src").write_text(part)
        (tmp_path / f"{part}.tgt").write_text(wanted, encoding="utf-8")
    data = of.ParallelText(tmp_path)
    task = of.Translation(data.tokenizer.vocab_size, 256, dim=8, heads=1, depth=1)
    task.model.search = lambda *_: [data.tokenizer.encode(found)]
    (figures,) = lightning.Trainer(**QUIET).validate(task, data, verbose=False)
    score = sacrebleu.corpus_bleu([found], [[wanted]], tokenize=words).score
    assert figures["val/bleu"] == pytest.approx(score)
    assert score > 40


def test_the_task_of_a_trained_model_takes_a_metric_beside_the_usual_settings():
    model = of.TextClassification(1, 4, 2, labels="numbers").model
    assert of.TextClassification.from_model(model).higher_is_better is False
    task = of.TextClassification.from_model(model, metric="pearson", lr=0.5)
    assert (task.metric, task.higher_is_better, task.lr) == ("pearson", True, 0.5)
