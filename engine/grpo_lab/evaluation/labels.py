"""Tasks whose answers are labels: which there are, and how a policy does on each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean

from grpo_lab.core.messages import Answer, as_text
from grpo_lab.core.seeds import seeded
from grpo_lab.evaluation.answer_scores import NO_LABEL, Counting, Counts, LabelScores
from grpo_lab.evaluation.trials import Trial
from grpo_lab.rewards.answers import accepted_answers, plain_text
from grpo_lab.rewards.extraction import final_answer, marked_answer
from grpo_lab.rewards.overlap import label_keys, labels_of
from grpo_lab.rewards.sample import Sample, UnusableAnswer
from grpo_lab.rollouts.task import Task

LAYERS = ("set_match", "multiple_choice", "exact_match")
MOST_LABELS = 1000
FEWEST_ROWS_A_LABEL = 3  # on average. With fewer, the answers are not classes.
MOST_ROWS_READ, MOST_EPISODES_READ = 20_000, 200  # an environment's problems are slower to open than a table's
MOST_TRIED = 26  # labels that a wrong reply is scored against one by one, as it may spell one in another way
HARDLY_EVER = 0.1  # of the times that it was the answer
FEWEST_IGNORED = 5  # answers. Fewer may be missed by chance.


class Labels:
    """Make one with `labels_in`."""

    def __init__(self, task: Task, layer: str) -> None:
        self.layer_name, self.layer = layer, task.scorer.built_in[layer]
        self.training_rows: dict[str, list[int]] = defaultdict(list)  # by label
        self._answers: dict[str, Answer] = {}  # by label
        self._by_key: dict[str, str] = {}
        self._by_letters: dict[str, list[str]] = defaultdict(list)

    def of_answer(self, answer: Answer) -> list[str]:
        """Each under the spelling that it first had. Empty if the answer is no label."""
        if self.layer_name == "set_match":
            return [self._named(label, label) for label in labels_of(answer) if label_keys(label)]
        try:
            (only,) = accepted_answers(answer)
        except (UnusableAnswer, ValueError):
            return []
        text = final_answer(as_text(only))
        return [self._named(text, only)] if text and not isinstance(only, list | dict) else []

    def scores(self, samples: Sequence[Sequence[Sample]], trial: Trial) -> LabelScores | None:
        """None if no held-out answer is a label."""
        answered = []
        for replies, attempts in zip(samples, trial.attempts, strict=True):
            for sample, attempt in zip(replies, attempts, strict=True):
                score = attempt.layers[self.layer_name]
                if sample.answer is not None and score is not None:
                    answered.append((sample, self.of_answer(sample.answer), score))

        counting = Counting()
        confusion: dict[str, Counter[str]] = defaultdict(Counter)
        for sample, wanted, score in answered:
            if self.layer_name == "set_match":
                given = self._set_in(sample)
            elif wanted:
                given = wanted if score >= 1 else self._label_in(sample)
                confusion[wanted[0]][given[0] if given else NO_LABEL] += 1
            else:
                continue
            counting.add(set(wanted), given, set(wanted) & set(given))
        if not counting.wanted:
            return None
        classes = counting.by_name()
        return LabelScores(
            classes=classes,
            macro_f1=fmean(each.f1 for each in classes),
            confusion={each.name: confusion[each.name] for each in classes if each.name in confusion},
            ignored=self._ignored(classes, len(samples[0])) if counting.agreed else [],
        )

    def _key(self, text: str) -> str:
        key = plain_text(text)
        return key.casefold() if getattr(self.layer, "ignore_case", True) else key

    def _named(self, text: str, answer: Answer) -> str:
        name = self._by_key.setdefault(self._key(text), text)
        if name not in self._answers:
            self._answers[name] = answer
            self._by_letters[_letters(name)].append(name)
        return name

    def _label_in(self, sample: Sample) -> list[str]:
        """The label for which the layer would have paid this reply."""
        candidates = list(self._by_letters.get(_letters(marked_answer(sample.parsed.text)), ()))
        if len(self._answers) <= MOST_TRIED:
            candidates += self._answers
        for candidate in candidates:
            try:
                if self.layer.score(sample._replace(answer=self._answers[candidate])):
                    return [candidate]
            except UnusableAnswer:  # this row has fewer options than others
                continue
        return []

    def _set_in(self, sample: Sample) -> list[str]:
        keys = label_keys(marked_answer(sample.parsed.text))
        return [self._by_key[key] for key in keys if key in self._by_key]

    def _ignored(self, classes: list[Counts], samples: int) -> list[str]:
        """A class is rare if it has under an even share of the training rows."""
        even_share = fmean(map(len, self.training_rows.values()))
        rare = [each for each in classes if each.wanted and len(self.training_rows.get(each.name, ())) < even_share]
        ignored = [each for each in rare if each.given <= HARDLY_EVER * each.wanted]
        missed = sum(each.wanted for each in ignored) / samples
        is_plain = missed >= FEWEST_IGNORED or (missed > 1 and ignored == rare)
        return [each.name for each in ignored] if is_plain else []


def _letters(text: str) -> str:
    """Looser than any layer, so it finds the few labels that a reply is worth scoring against."""
    return "".join(filter(str.isalnum, plain_text(text).casefold()))


def labels_in(task: Task) -> Labels | None:
    """From the training rows. None unless a layer compares replies with answers that repeat."""
    layer = next((name for name in LAYERS if name in task.scorer.built_in), None)
    if layer is None or not task.env.repeatable:
        return None
    env, labels = task.env, Labels(task, layer)
    most = MOST_ROWS_READ if task.config.env.name == "dataset" else MOST_EPISODES_READ
    places = sorted(seeded("labels").sample(range(env.train_size), min(env.train_size, most)))
    for place in places:
        with closing(env.replay(env.problem("train", place))) as episode:
            for name in labels.of_answer(episode.answer) if episode.answer is not None else ():
                labels.training_rows[name].append(place)
        if len(labels.training_rows) > MOST_LABELS:
            return None
    count, uses = len(labels.training_rows), sum(map(len, labels.training_rows.values()))
    return labels if 1 < count <= uses / FEWEST_ROWS_A_LABEL else None
