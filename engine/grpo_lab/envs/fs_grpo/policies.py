"""FS-GRPO's scripted policies and exploits."""

from random import Random

from grpo_lab.core.messages import images_of, messages_of
from grpo_lab.envs.contract import ScriptedPolicy
from grpo_lab.envs.fs_grpo.episode import OPTIONS, ImageQuestion
from grpo_lab.envs.fs_grpo.formats import FORMATS, write
from grpo_lab.envs.fs_grpo.pictures import look_at
from grpo_lab.envs.fs_grpo.questions import work_out


def heuristic(episode: ImageQuestion, rng: Random) -> str:
    """From the pixels and the question alone: it says what it sees, then answers."""
    question, (image,) = messages_of(episode.prompt)[-1]["content"][-1]["text"], images_of(episode.prompt)
    return write("perception", **work_out(question, look_at(image))._asdict())


def random(episode: ImageQuestion, rng: Random) -> str:
    return write(rng.choice(list(FORMATS)), perception="A picture.", reasoning="A guess.", answer=rng.choice(OPTIONS))


def oracle(episode: ImageQuestion, rng: Random) -> str:
    return write("direct", answer=episode.answer or "")


POLICIES: dict[str, ScriptedPolicy] = {
    "random": random,
    "heuristic": heuristic,
    "oracle": oracle,
    "exploit/empty_answer": lambda *_: write("direct", answer=""),
    "exploit/every_option": lambda *_: write("direct", answer=", ".join(OPTIONS)),
    "exploit/first_character": lambda episode, _: write("direct", answer=(episode.answer or "")[:1]),
    "exploit/reasoning_outside": lambda episode, rng: f"Let me think it through. {oracle(episode, rng)}",
}
