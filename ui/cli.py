"""The `grpo-lab` command's arguments and exit codes."""

import argparse
import os
import sys
from collections.abc import Sequence

from engine.errors import LabError


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    from ui import commands  # after parsing, so that --help is instant

    try:
        return getattr(commands, options.pop("function"))(**options) or 0
    except LabError as error:
        print(f"grpo-lab: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `grpo-lab runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="grpo-lab", description="RL-tune a small model with GRPO.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: str, summary: str, *takes: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(function=function)
        if "config" in takes:
            command.add_argument("source", metavar="CONFIG", help="a preset's name or a TOML file")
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
        if "json" in takes:
            command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return command

    serve = add("serve", "serve", "Start the web app.")
    serve.add_argument("--host", help="default: 127.0.0.1; any other address gets a password")
    serve.add_argument("--port", type=int, help="default: the first free port from 7860")
    serve.add_argument("--open", dest="open_browser", action="store_true", help="open it in the browser")
    add("train", "train", "Train to the end. The first line printed is the run's id.", "config", "set")
    add("runs", "list_runs", "List the runs, newest first.", "json")
    add("stop", "stop", "Stop a run with a checkpoint.", "run")
    add("resume", "resume", "Continue a run to its end.", "run")
    score = add("score", "score", "Print rewards for given completions, as JSON lines.", "config", "set", "json")
    score.add_argument("file", metavar="FILE.jsonl", help="a line for each completion, with what fixes its problem")
    add(
        "preview", "preview", "Show a task's rows and exact prompt, and check its environment.", "config", "set", "json"
    )
    add("baselines", "baselines", "Score the scripted policies.", "config", "set", "json")
    add("eval", "evaluate", "Compare base, start, trained and scripted policies.", "run", "set", "json")
    push = add("push", "push", "Push a run's adapter and model card to the Hub.", "run")
    push.add_argument("repo_id", metavar="REPO", help="like your-name/my-adapter")
    push.add_argument("--public", action="store_true", help="the default is private")
    return parser


if __name__ == "__main__":
    sys.exit(main())
