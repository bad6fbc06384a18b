"""Answering a job's rows in batches, each of which is saved when it is done."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import images_of, prompt_text
from grpo_lab.envs.dataset.environment import Question
from grpo_lab.envs.dataset.tables import Row
from grpo_lab.inference.prediction.job import Job
from grpo_lab.inference.prediction.progress import Completion, Completions
from grpo_lab.inference.prediction.prompts import Reader
from grpo_lab.models.policy import Policy
from grpo_lab.models.sampler import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS, MAX_ROWS
from grpo_lab.rollouts.collector import Actor, Request, Response
from grpo_lab.rollouts.model_actor import model_actor

WINDOW_ROWS = 2048
WINDOW_BYTES = 2**27
# For sizing batches only.
CHARACTERS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 256
LONGEST_TOKEN = 256  # characters; a text that is longer than a context of these is not worth encoding

EMPTY = "no completion, as the prompt is empty"
TOO_LONG = "no completion, as the prompt leaves no room for one in the model's context"
CUT_OFF = "the completion was cut off at the run's limit of tokens"


class Window(NamedTuple):
    """Consecutive rows, by their numbers from 0."""

    first: int
    questions: dict[int, Question]
    refused: Completions


def answer(job: Job, read: Reader, policy: Policy, on_progress: Callable[[int], object]) -> None:
    """`on_progress` gets the number of rows that are done, first those of earlier attempts."""
    actor = model_actor(policy, job.decoding)
    budget = CPU_BATCH_TOKENS if policy.device.type == "cpu" else GPU_BATCH_TOKENS
    with job.log.appending():
        first, saved = max(job.log.windows(), key=lambda pair: pair[0], default=(0, {}))
        done = first + len(saved)
        on_progress(done)
        rows = islice(enumerate(job.table.rows()), first, None)
        for window in _windows(rows, read, policy.encoder.context_length):
            refused = {row: why for row, why in window.refused.items() if row not in saved}
            if refused:
                job.log.add(window.first, refused)
                done += len(refused)
                on_progress(done)
            # The batches are those of an unbroken job, so that a resumed one rounds as that does.
            for batch in _batches(window.questions, job.decoding.max_new_tokens, budget):
                questions = {row: window.questions[row] for row in batch if row not in saved}
                if questions:
                    job.log.add(window.first, _complete(actor, questions))
                    done += len(questions)
                    on_progress(done)


def _windows(rows: Iterable[tuple[int, Row]], read: Reader, context: int | None) -> Iterator[Window]:
    window, size = None, 0
    for number, row in rows:
        window = window or Window(number, {}, {})
        try:
            question = _question(row, read, context)
            window.questions[number] = question
            prompt = question.observe()
            size += len(prompt_text(prompt)) + sum(len(image.data) for image in images_of(prompt))
        except _Refused as refusal:
            window.refused[number] = Completion(None, str(refusal))
        except InputError as error:
            window.refused[number] = _failed(error)
        if number + 1 - window.first == WINDOW_ROWS or size > WINDOW_BYTES:
            yield window
            window, size = None, 0
    if window:
        yield window


class _Refused(Exception):
    pass


def _question(row: Row, read: Reader, context: int | None) -> Question:
    example = read(row)
    if example.prompt is None:
        raise _Refused(EMPTY)
    if context and len(prompt_text(example.prompt)) > context * LONGEST_TOKEN:
        raise _Refused(TOO_LONG)
    return Question(example)


def _batches(questions: dict[int, Question], new_tokens: int, budget: int) -> Iterator[list[int]]:
    """Of about `budget` tokens, and of prompts that are alike in length, as a batch is padded to its longest."""
    texts = {row: prompt_text(question.observe()) for row, question in questions.items()}
    shared = len(os.path.commonprefix(list(texts.values())))  # noqa: RUF071 (text, which goes through the model once)
    batch: list[int] = []
    tokens = 0
    for row in sorted(texts, key=lambda row: (len(texts[row]), texts[row])):
        images = images_of(questions[row].observe())
        cost = (len(texts[row]) - shared) // CHARACTERS_PER_TOKEN + len(images) * TOKENS_PER_IMAGE + new_tokens
        if batch and (tokens + cost > budget or len(batch) == MAX_ROWS):
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        tokens += cost
    if batch:
        yield batch


def _complete(actor: Actor, questions: dict[int, Question]) -> Completions:
    """A prompt that cannot be encoded is found by halving the batch, and costs no other row its completion."""
    rows = list(questions)
    try:
        responses = actor([Request(question, question.observe(), seed=0) for question in questions.values()])
    except InputError as error:
        if len(rows) == 1:
            return {rows[0]: _failed(error)}
        completions: Completions = {}
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            completions |= _complete(actor, {row: questions[row] for row in half})
        return completions
    return dict(zip(rows, map(_completion, responses), strict=True))


def _completion(response: Response) -> Completion:
    if response.no_room:
        return Completion(None, TOO_LONG)
    return Completion(response.reply.text, "" if response.reply.finished else CUT_OFF)


def _failed(error: InputError) -> Completion:
    return Completion(None, f"no completion: {error}")
