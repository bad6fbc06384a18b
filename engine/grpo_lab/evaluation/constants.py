"""Fixed replies to try against a model, taken from what it said itself.

An environment's own candidates can miss what the layers pay for, such as a format. The model has found that out.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean

from grpo_lab.evaluation.trials import Case, Trial, filled_together
from grpo_lab.rewards.extraction import final_answer

Script = tuple[str, ...]  # a reply for each turn, whatever the prompt says; the last one repeats
COMMON_REPLIES = 3
COMMON_ANSWERS = 3


def scripts_from(trial: Trial, cases: Sequence[Case], offered: Sequence[str]) -> list[Script]:
    """`offered` are the environment's candidates, best first."""
    totals: dict[str, list[float]] = defaultdict(list)
    for samples in trial.attempts:
        for attempt in samples:
            for text in attempt.replies:
                totals[text].append(attempt.total)
    best_first = sorted(totals, key=lambda text: -fmean(totals[text]))
    commonest = sorted(best_first, key=lambda text: -len(totals[text]))[:COMMON_REPLIES]
    texts = [*commonest, *best_first[:1], *_answers_in_its_form(trial, cases, offered)]
    scripts: list[Script] = [(text,) for text in texts]
    by_turn = _commonest_by_turn(trial)
    if len(set(by_turn)) > 1:
        scripts.append(by_turn)
    return list(dict.fromkeys(scripts))


def best_constant(candidates: Sequence[Trial], others: Sequence[Trial], weights: Mapping[str, float]) -> Trial:
    """Chosen in hindsight on these very problems, which makes it the hardest fixed reply to beat."""
    filled = filled_together([*candidates, *others], weights)
    best = max(range(len(candidates)), key=lambda place: sum(filled[place].totals))
    return candidates[best]


def _commonest_by_turn(trial: Trial) -> Script:
    episodes = [attempt.replies for samples in trial.attempts for attempt in samples]
    script = []
    for turn in zip_longest(*episodes):
        counts = Counter(text for text in turn if text is not None)
        script.append(counts.most_common(1)[0][0])
    return tuple(script)


def _answers_in_its_form(trial: Trial, cases: Sequence[Case], offered: Sequence[str]) -> list[str]:
    """The best-paid reply that shows where its answer is, with each common answer in that place."""
    counts = Counter(final_answer(case.answer) for case in cases if case.answer)
    if not counts:
        return []
    common = offered[:COMMON_ANSWERS] or [answer for answer, _ in counts.most_common(COMMON_ANSWERS)]
    pairs = [(attempt, case) for case, samples in zip(cases, trial.attempts, strict=True) for attempt in samples]
    for attempt, case in sorted(pairs, key=lambda pair: -pair[0].total):
        text = attempt.replies[-1]
        for given in filter(None, [final_answer(case.answer or ""), *common, final_answer(text)]):
            places = list(re.finditer(rf"(?<!\w){re.escape(given)}(?!\w)", text, re.IGNORECASE))
            if places and given != text.strip():
                before, after = text[: places[-1].start()], text[places[-1].end() :]
                return [before + answer + after for answer in common]
    return []
