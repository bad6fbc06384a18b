"""A prompt like the run's, for its card. A person's own rows and code are never published, so they are never read."""

from contextlib import closing

from PIL import Image as Pillow

from grpo_lab.config.run_config import RunConfig
from grpo_lab.core.images import Image
from grpo_lab.core.messages import Message, Prompt
from grpo_lab.envs.registry import make_environment

OWN_TASKS = ("dataset", "python", "openenv")
BLANK = Image.of(Pillow.new("RGB", (224, 224), "white"))


def example_prompt(config: RunConfig, with_image: bool, question: str | None = None) -> Prompt:
    """A built-in system's first held-out prompt, or the settings of the person's own task around `question`."""
    if config.env.name not in OWN_TASKS:
        own_files = {key: None for key in ("path", "test_path") if hasattr(config.env, key)}
        with (
            closing(make_environment(config.env.model_copy(update=own_files))) as env,
            closing(env.replay(env.problem("test", 0))) as episode,
        ):
            return episode.observe()
    options = config.env.model_dump()
    text = question or options.get("prompt_template") or "Your prompt goes here."
    if options.get("raw_prompt") and not with_image:
        return text + (options.get("prefill") or "")
    system = options.get("system_prompt") or options.get("instructions")
    content = [{"type": "image", "image": BLANK}, {"type": "text", "text": text}] if with_image else text
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    prefill = [{"role": "assistant", "content": options["prefill"], "prefill": True}] if options.get("prefill") else []
    return [*opening, {"role": "user", "content": content}, *prefill]
