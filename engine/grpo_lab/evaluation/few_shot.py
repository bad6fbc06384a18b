"""A rival that is not trained: a model with the list of labels and some training examples in its prompt.

Every problem gets the same examples, in front of its own words, so the fast path runs them once for a batch.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from os.path import commonprefix
from typing import TYPE_CHECKING, NamedTuple

from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.core.messages import Message, Prompt, ToolChat, left_open, messages_of, split_prefill
from grpo_lab.core.seeds import seeded
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.evaluation.labels import Labels
from grpo_lab.rollouts.collector import Actor, Request, Response
from grpo_lab.rollouts.task import Task

if TYPE_CHECKING:
    from grpo_lab.models.encoding import Encoder

EXAMPLES = 32  # or one for each label, if that is more
MOST_TOKENS = 4096  # added to a prompt
LONG_INSTRUCTION = 200  # characters. One that opens every question is said once, which leaves room for more examples.
GAP = "\n\n"  # between the examples of a raw prompt


class Example(NamedTuple):
    prompt: Prompt
    reply: str


class FewShot:
    def __init__(self, examples: Sequence[Example], label_list: str) -> None:
        self.examples, self.label_list = list(examples), label_list
        seeded("few-shot order").shuffle(self.examples)  # or the rarest labels would all come last
        questions = [messages_of(each.prompt)[_question_place(each.prompt)]["content"] for each in examples]
        self.instruction = ""
        if len(questions) > 1 and all(isinstance(text, str) for text in questions):
            shared = commonprefix(questions).rpartition("\n")[0]  # noqa: RUF071 (these are texts, and not paths)
            self.instruction = shared if len(shared) >= LONG_INSTRUCTION else ""

    def around(self, prompt: Prompt) -> Prompt:
        opening = [text for text in (self.instruction, self.label_list) if text]
        if isinstance(prompt, str):
            shown = [self._shortened(str(each.prompt)) + each.reply for each in self.examples]
            return GAP.join([*opening, *shown, self._shortened(prompt)])
        own = messages_of(prompt)
        system = [message for message in own[:1] if message["role"] == "system"]
        if opening:
            texts = [str(message["content"]) for message in system]
            system = [{"role": "system", "content": GAP.join([*texts, *opening])}]
        messages = system
        for example in self.examples:
            turns, prefill = split_prefill(example.prompt)
            reply = prefill.removesuffix(left_open(prefill)) + example.reply
            messages += [*self._turns(turns), {"role": "assistant", "content": reply}]
        messages += self._turns(own)
        return prompt._replace(messages=messages) if isinstance(prompt, ToolChat) else messages

    def actor(self, model: Actor) -> Actor:
        def act(requests: Sequence[Request]) -> list[Response]:
            responses = model([request._replace(prompt=self.around(request.prompt)) for request in requests])
            if not self._replies_run_on:
                return list(responses)
            return [_without_gap(response) for response in responses]

        return act

    def decoding(self, decoding: Decoding) -> Decoding:
        if not self._replies_run_on:
            return decoding
        by_task = tuple((name, self.decoding(own)) for name, own in decoding.by_task)
        return replace(decoding, stop_strings=(*decoding.stop_strings, GAP), by_task=by_task)

    @property
    def _replies_run_on(self) -> bool:
        """Raw examples have no end token, so a model that imitates them goes on to make up another."""
        return all(isinstance(each.prompt, str) and GAP not in each.reply for each in self.examples)

    def _turns(self, messages: list[Message]) -> list[Message]:
        turns = []
        for place, message in enumerate(messages):
            if message["role"] == "user" and isinstance(message["content"], str):
                turns.append(message | {"content": self._shortened(message["content"])})
            elif place or message["role"] != "system":
                turns.append(message)
        return turns

    def _shortened(self, question: str) -> str:
        return question.removeprefix(self.instruction).lstrip("\n") if self.instruction else question


def few_shot_for(held_out: HeldOut, labels: Labels | None, encoder: "Encoder", is_local: bool) -> FewShot:
    """With as many examples as fit. `encoder` counts tokens, and its context is a limit if the model `is_local`."""
    task = held_out.task
    examples = _training_examples(task, labels)
    if not examples:
        raise InputError("few-shot needs training examples with answers or demonstrations, and this task has none.")
    longest = max((each.prompt for each in held_out.questions), key=lambda each: len(encoder.encode_prompt(each)))
    limit = len(encoder.encode_prompt(longest)) + MOST_TOKENS
    if is_local and encoder.context_length:
        room = encoder.context_length // 2 if task.env.whole_episodes else encoder.context_length
        limit = min(limit, room - task.config.sampling.max_completion_length)

    label_list = ""
    if labels and labels.layer_name != "multiple_choice":
        how_many = "those of these labels that apply" if labels.layer_name == "set_match" else "one of these labels"
        label_list = f"Answer with {how_many}: {', '.join(sorted(labels.training_rows))}"

    def size(count: int) -> int:
        return len(encoder.encode_prompt(FewShot(examples[:count], label_list).around(longest)))

    count = bisect_right(range(1, len(examples) + 1), limit, key=size)
    if not count:
        raise InputError(f"few-shot has no room: with one example, a prompt has {size(1):,} tokens of {limit:,}.")
    return FewShot(examples[:count], label_list)


def _training_examples(task: Task, labels: Labels | None) -> list[Example]:
    """The most useful first: one of each label, from the commonest, before a second of any."""
    env, rng = task.env, seeded("few-shot", task.config.eval.seed)
    demonstrated = env.demonstrated()
    places = rng.sample(demonstrated, min(EXAMPLES, len(demonstrated)))
    if labels:
        usable = set(demonstrated)
        by_label = []
        for rows in sorted(labels.training_rows.values(), key=len, reverse=True):
            own = [place for place in rows if place in usable]
            by_label.append(rng.sample(own, min(EXAMPLES, len(own))))
        in_turn = [place for turn in zip_longest(*by_label) for place in turn if place is not None]
        places = list(dict.fromkeys(in_turn))[: max(EXAMPLES, len(by_label))]
    examples = []
    for place in places:
        with closing(env.replay(env.problem("train", place))) as episode:
            reply = env.demonstration(episode)
            if reply:
                examples.append(Example(episode.observe(), reply))
    return examples


def _question_place(prompt: Prompt) -> int:
    roles = [message["role"] for message in messages_of(prompt)]
    return roles.index("user") if "user" in roles else 0


def _without_gap(response: Response) -> Response:
    return response._replace(reply=replace(response.reply, text=response.reply.text.partition(GAP)[0]))
