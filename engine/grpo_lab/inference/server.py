"""The inference process: each request is answered on its own thread."""

import threading
import traceback
from contextlib import nullcontext

from grpo_lab.core.errors import WorkError
from grpo_lab.core.failures import explain
from grpo_lab.inference.handlers import handle
from grpo_lab.inference.messages import Request
from grpo_lab.process import rpc

AT_ONCE = threading.Semaphore(4)
VISITORS_AT_ONCE = threading.Semaphore(2)  # of those four


def _handle_in_turn(send: rpc.Send, request: Request, is_training: bool, visitor: bool) -> None:
    visitors_turn = VISITORS_AT_ONCE if visitor else nullcontext()
    with visitors_turn, AT_ONCE:
        handle(request, is_training, send)


def _as_lab_error(error: Exception) -> WorkError:
    traceback.print_exception(error)
    return WorkError(str(explain(error)))


def main() -> None:
    for call in rpc.incoming_calls():
        threading.Thread(target=call.answer, args=[_handle_in_turn, _as_lab_error], daemon=True).start()


if __name__ == "__main__":
    main()
