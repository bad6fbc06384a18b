"""Tiny real models with a real tokenizer, built from configs, and a toy environment for them."""

import os
from functools import cache

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo_lab.config.loading import config_from_keys
from grpo_lab.config.sections import Lora
from grpo_lab.core.seeds import seeded
from grpo_lab.envs.contract import Episode, Layer, Outcome, Problem
from grpo_lab.envs.options import EnvOptions
from grpo_lab.envs.registered import RegisteredEnvironment
from grpo_lab.envs.rhythm import policies, prompt
from grpo_lab.envs.rhythm.environment import Rhythm
from grpo_lab.evaluation.held_out import HeldOut
from grpo_lab.models.adapters import with_new_adapter
from grpo_lab.models.encoding import Encoder
from grpo_lab.rollouts.task import Task
from grpo_lab.runs.reporter import Reporter
from grpo_lab.training.worker import work

DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # `make test-gpu` sets it
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
TAKE_PARTS = ("idefics", "llava", "smolvlm")  # TRL's templates of vision models, whose content is a list of parts


@cache
def _trained_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    words = " ".join(word for scale in prompt.LEVEL_WORDS for word in scale)
    tokenizer.train_from_iterator(
        [prompt.TASK, words] * 2,
        vocab_size=448,
        special_tokens=["<s>", "</s>", "<|end|>"],
        show_progress=False,
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer.to_str()


def make_tokenizer(template=TEMPLATE):
    """It adds a BOS, has no pad token, and ends turns with a token that is not its EOS."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


def save_model(folder, model_type="llama", stop_often=False, generation=None, teach=False, **settings):
    tokenizer = make_tokenizer()
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
    }
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": None}
    ids = {"vocab_size": len(tokenizer) + 2, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(0)
    # Weights large enough that attention and position matter to the output.
    config = AutoConfig.for_model(model_type, **sizes | ids | {"initializer_range": 0.2} | settings)
    model = AutoModelForCausalLM.from_config(config)
    if teach:
        _teach_rhythms_format(model, tokenizer)
    stop_ids = [EOS, END_OF_TURN, *(range(3, len(tokenizer), 8) if stop_often else ())]
    model.generation_config.update(eos_token_id=stop_ids, **generation or {})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _teach_rhythms_format(model, tokenizer):
    """Random replies in the right form, so that rewards differ within a group from the first step."""
    env, encoder, rng = Rhythm(Rhythm.Options(name="rhythm")), Encoder(tokenizer, frozenset([END_OF_TURN])), seeded(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for index in range(400):
        week = env.replay(env.problem("train", index))
        asked, reply = encoder.encode_prompt(week.observe()), encoder.encode_reply(policies.random(week, rng))
        model(torch.tensor([asked + reply]), labels=torch.tensor([[-100] * len(asked) + reply])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def nudge(model, seed, scale=0.05):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in sorted(model.named_parameters()):
        if ".default." in name:
            weight.data += scale * torch.randn(weight.shape, generator=generator).to(weight.device)


def with_random_adapter(base, seed=0, scale=0.05):
    policy = with_new_adapter(base, Lora(), seed)
    nudge(policy.model, seed, scale)
    return policy


def tiny_config(model, **changes):
    """`train__beta=0` sets train.beta."""
    values = {
        "model": model,
        "device": DEVICE,
        "precision": "fp32",
        "env.name": "rhythm",
        "sampling.num_generations": 4,
        "sampling.max_completion_length": 8,
        "train.max_steps": 4,
        "train.max_idle_steps": 0,  # a random model often earns nothing, and some tests need a run that goes on
        "train.learning_rate": 1e-2,
        "eval.episodes": 0,
    }
    return config_from_keys(
        values | {key if "." in key else key.replace("__", "."): value for key, value in changes.items()}
    )


def task_of(config):
    return Task(config).prepare()


def held_out_of(config):
    return HeldOut(task_of(config), config.eval)


def dataset_config(model, path, layers=None, **changes):
    weights = {f"rewards.{key}": weight for key, weight in (layers or {"exact_match": 1.0}).items()}
    return tiny_config(model, env__name="dataset", env__path=str(path), **changes | weights)


def write_questions(path, count=40):
    lines = (f"What is {number} and one?,{number + 1},topic {number % 8}\n" for number in range(count))
    path.write_text("question,answer,topic\n" + "".join(lines))
    return path


def train_here(store, config, reporter=Reporter):
    """The worker's job, without the seconds that a new process takes."""
    run = store.create(config)
    work(reporter(run))
    return run


def stopping_at(stop_phase, step):
    class StopsAtStep(Reporter):
        def report(self, phase, done=0, total=0):
            super().report(phase, done, total)
            if (phase, done) == (stop_phase, step - 1):
                self.run.stop()

    return StopsAtStep


class SpacesEpisode(Episode):
    done = False

    def __init__(self, seed):
        self.seed = seed

    def observe(self):
        rng = seeded(self.seed)
        return "Plan one week. " * 8 + " ".join(rng.choices(["work", "sleep", "study"], k=rng.randint(1, 70)))

    def step(self, reply):
        self.done = True
        return Outcome({"spaces": reply.text.count(" ") / 8, "letters": len(reply.text) / 50}, reply.text)


class Spaces(RegisteredEnvironment):
    """Ragged prompts with a shared opening, and rewards that a random model's replies already differ on."""

    Options = EnvOptions
    description = "Write many spaces."
    train_size = 50

    @property
    def layers(self):
        return {"spaces": Layer(1.0, "Spaces."), "letters": Layer(0.1, "Characters.")}

    def problem(self, split, index):
        return Problem(index + (0 if split == "train" else 1000))

    def reset(self, seed):
        return SpacesEpisode(seed)
