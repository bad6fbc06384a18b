"""The `grpo-lab` command's arguments and exit codes."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from grpo_lab.core.errors import LabError

MODULES = {"export": "publish", "push": "publish", "deploy": "publish", "predict": "predict"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(arguments))
    function = options.pop("function")
    module = import_module(f"grpo_lab_ui.cli.{MODULES.get(function, 'commands')}")  # late, so --help is instant
    try:
        return getattr(module, function)(**options) or 0
    except LabError as error:
        print(f"grpo-lab: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `grpo-lab runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="grpo-lab", description="RL-tune a small model with GRPO.")
    commands = whole.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, summary: str, *takes: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=function)
        if "config" in takes:
            command.add_argument("source", metavar="CONFIG", help="a preset's name or a TOML file")
        if "task" in takes:
            sources = "a data file, hf:DATASET or an environment's .py file, to plan for; or a preset or a TOML file"
            command.add_argument("source", metavar="SOURCE", help=sources)
        if "run" in takes:
            command.add_argument("run_id", metavar="RUN", help="a run's id")
        if "set" in takes:
            command.add_argument(
                "--set",
                dest="overrides",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="change a setting",
            )
        if "comparison" in takes:
            policy = (
                "base, start, recommended, trained, best, a step, RUN[:CHECKPOINT], adapter:ID, few-shot, model:ID, "
                "api:NAME@URL or a scripted policy"
            )
            repeated = partial(command.add_argument, action="append", default=[])
            evaluated = f"the policy to evaluate: {policy}; default: the run's own checkpoint"
            command.add_argument("--policy", "--judge", dest="judge", default="", metavar="POLICY", help=evaluated)
            repeated("--against", metavar="POLICY", help="repeatable; the verdict is against the first")
            repeated("--also", metavar="TASK", help="a preset, TOML file or run to check for regressions on")
            repeated("--by", metavar="COLUMN", help="slice the result by this column")
        if "weights" in takes:
            command.add_argument("--merged", action="store_true", help="a whole model; the default is the adapter")
        if "weights" in takes or "checkpoint" in takes:
            names = "recommended, trained (the last step), best, start or a step"
            default = "recommended" if name == "predict" else "the run's own"
            command.add_argument("--checkpoint", default="", help=f"{names}; default: {default}")
        if "json" in takes:
            command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return command

    serve = add("serve", "serve", "Start the web app.")
    serve.add_argument("--host", help="default: 127.0.0.1; any other address gets a password")
    serve.add_argument("--port", type=int, help="default: the first free port from 7860")
    serve.add_argument("--open", dest="open_browser", action="store_true", help="open it in the browser")
    serve.add_argument("--share", action="store_true", help="also serve through a public Gradio link, with a password")
    add("check", "check", "Preflight: will this run learn, and will it fit?", "task", "set", "json")
    plan = add("plan", "plan", "Show the settings that train would choose for a file, and why.", "set")
    plan.add_argument("source", metavar="FILE", help="a data file, hf:DATASET or an environment's .py file")
    plan.add_argument("--toml", dest="as_toml", action="store_true", help="print the whole config")
    train = add("train", "train", "Train to the end. The first line printed is the run's id.", "task", "set")
    train.add_argument(
        "--sweep", action="append", default=[], metavar="KEY=A,B", help="queue a run for each value; repeatable"
    )
    add("runs", "list_runs", "List the runs, newest first.", "json")
    add("stop", "stop", "Stop a run with a checkpoint.", "run")
    add("resume", "resume", "Continue a run to its end.", "run")
    extend = add("extend", "extend", "Give a finished run more GRPO steps or minutes.", "run")
    extend.add_argument("--steps", type=int, metavar="N")
    extend.add_argument("--minutes", type=float, metavar="M")
    add("rename", "rename", "Give a run a name beside its id.", "run").add_argument("name", metavar="NAME")
    add("delete", "delete", "Delete a run, with its adapters and logs.", "run")
    add("findings", "findings", "Say why a run may not be learning.", "run", "json")
    rollouts = add("rollouts", "rollouts", "Print a run's rollouts as JSON lines.", "run", "json")
    rollouts.add_argument("--step", type=int, help="default: all")
    rollouts.add_argument("--score", default="total", help="what --min and --max bound: total, advantage or a layer")
    rollouts.add_argument("--min", dest="low", type=float, default=-math.inf)
    rollouts.add_argument("--max", dest="high", type=float, default=math.inf)
    rollouts.add_argument("--text", default="", help="in the prompt or a reply, in any case")
    rollouts.add_argument(
        "--in", dest="within", choices=["both", "reply", "prompt"], default="both", help="where --text is looked for"
    )
    score = add("score", "score", "Print rewards for given completions, as JSON lines.", "config", "set", "json")
    score.add_argument("file", metavar="FILE.jsonl", help="a line for each completion, with what fixes its problem")
    add(
        "preview", "preview", "Show a task's rows and exact prompt, and check its environment.", "config", "set", "json"
    )
    add("baselines", "baselines", "Score the scripted policies.", "config", "set", "json")
    add("eval", "evaluate", "Compare base, start, trained and scripted policies.", "run", "set", "comparison", "json")
    report = add("report", "report", "Write an evaluation as an offline page and a CSV.", "run", "set", "comparison")
    report.add_argument("folder", metavar="DIR")
    predict = add("predict", "predict", "Add the model's completion to each row of a table.", "run", "checkpoint")
    predict.add_argument("source", metavar="IN", help="a table with the columns that the run's prompts are made from")
    predict.add_argument("target", metavar="OUT", help="its suffix names the format")
    predict.add_argument("--sheet", help="of an xlsx or JSON file that has several tables")
    predict.add_argument("--overwrite", action="store_true", help="replace OUT, whatever it holds")
    export = add("export", "export", "Write a checked model, with its card, to a new folder.", "run", "weights", "json")
    export.add_argument("folder", metavar="DIR")
    push = add("push", "push", "Push a checked model, with its card, to the Hub.", "run", "weights")
    push.add_argument("repo_id", metavar="REPO", help="like your-name/my-adapter")
    push.add_argument("--public", action="store_true", help="the default is private")
    push.add_argument(
        "--yes", action="store_true", help="replace what the repository holds, or make it public, without asking"
    )
    deploy = add("deploy", "deploy", "Create or update a private Hugging Face Space that runs the app.")
    deploy.add_argument("space", metavar="SPACE", help="like your-name/grpo-lab")
    deploy.add_argument("--hardware", help="like t4-small or a10g-small; default: what it has, or the free cpu-basic")
    deploy.add_argument(
        "--sleep-minutes", type=int, metavar="N", help="idle time before paid hardware sleeps; default: 60"
    )
    deploy.add_argument(
        "--with",
        dest="additions",
        action="append",
        default=[],
        metavar="WHAT",
        help="a file or folder of yours, a requirements.txt or packages.txt, or an extra like openenv; repeatable",
    )
    deploy.add_argument("--users", metavar="A,B", help="Hugging Face names of further owners; '' removes them")
    deploy.add_argument("--dry-run", metavar="DIR", help="write the Space's files here, and send nothing")
    deploy.add_argument("--yes", action="store_true", help="agree to the plan without being asked")
    return whole


if __name__ == "__main__":
    sys.exit(main())
