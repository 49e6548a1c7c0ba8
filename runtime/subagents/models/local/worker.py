"""The embedded engine's process: `python worker.py MODEL LISTENING_FD`.

On each connection it sends lines of status until the model is loaded, reads one line of the
engine's arguments, and streams the reply as Chat Completions events.
"""

import json
import os
import shutil
import socket
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

_FILES = ["*.json", "*.safetensors", "*.jinja"]
_PROGRESS_BAR_BYTES = 50_000_000  # the total grows as files start, and the small ones finish first


class Engine:
    def __init__(self, model: str) -> None:
        self._model = model
        self._progress: dict[str, int] = {}
        self._lock = threading.Lock()
        self._loader = ThreadPoolExecutor(1)
        self._runner: Future[Any] | None = None

    def serve(self, connection: socket.socket) -> None:
        # The other end hangs up to cancel. Dropping the engine's stream then stops the work.
        with connection, connection.makefile("rb") as incoming, suppress(ConnectionError):

            def send(message: object, frame: str = "{}\n") -> None:
                connection.sendall(frame.format(json.dumps(message)).encode())

            with self._lock:
                if self._runner is None or (self._runner.done() and self._runner.exception()):
                    self._runner = self._loader.submit(self._load)
                runner = self._runner
            while not runner.done():
                wait([runner], timeout=0.1)
                if self._progress:
                    send(self._progress)
            if error := runner.exception():
                send({"error": str(error) or type(error).__name__})
                return
            send({"ready": True})
            if not (line := incoming.readline()):
                return
            try:
                for chunk in self._start(runner.result(), json.loads(line)):
                    send(_as_event(chunk), "data: {}\n\n")
            except (TypeError, ValueError) as refusal:
                send({"error": {"message": str(refusal), "code": 400}}, "data: {}\n\n")

    def _start(self, runner: Any, arguments: dict[str, Any]) -> Any:
        from mistralrs import ChatCompletionRequest, ToolChoice

        if bias := arguments.get("logit_bias"):  # JSON's keys are text
            arguments["logit_bias"] = {int(token): value for token, value in bias.items()}
        choice = ToolChoice.Auto if arguments["tool_schemas"] else None
        request = ChatCompletionRequest(
            model="default", stream=True, tool_choice=choice, **arguments
        )
        with self._lock:  # only one thread may be in this call, though streams run side by side
            return runner.send_chat_completion_request(request)

    def _load(self) -> Any:
        folder = self._find_folder()
        try:
            from mistralrs import Runner, Which

            which: Any = Which.Plain(model_id=folder)
            return Runner(which=which, token_source="none")
        except BaseException as error:  # a panic in the engine isn't an Exception
            raise RuntimeError(f"the embedded engine can't load {self._model}: {error}") from None

    def _find_folder(self) -> str:
        folder = Path(self._model)
        if (folder / "config.json").is_file():
            return str(folder.absolute())
        if folder.exists() or self._model.startswith(("/", ".", "~")):
            raise RuntimeError(f"{folder} is not a folder with a model's config.json in it")
        try:
            return self._download()
        except Exception as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise RuntimeError(
                f"{self._model} is not a folder, and Hugging Face didn't supply it: {reason}"
            ) from None

    def _download(self) -> str:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm  # type: ignore[import-untyped]

        engine = self

        class Progress(tqdm):  # type: ignore[misc]
            def update(self, n: float | None = 1) -> None:
                super().update(n)
                if self.unit == "B" and (total := int(self.total or 0)) >= _PROGRESS_BAR_BYTES:
                    done = max(int(self.n), engine._progress.get("downloaded", 0))
                    engine._progress = {"downloaded": min(done, total), "total": total}

        return snapshot_download(
            self._model, allow_patterns=_FILES, ignore_patterns=["*/*"], tqdm_class=Progress
        )


def _as_event(chunk: Any) -> dict[str, Any]:
    choice, usage = chunk.choices[0], chunk.usage
    calls = [
        {"id": c.id, "function": {"name": c.function.name, "arguments": c.function.arguments}}
        for c in choice.delta.tool_calls or ()
    ]
    delta = {
        "content": choice.delta.content,
        "reasoning_content": choice.delta.reasoning_content,
        "tool_calls": calls,
    }
    counts = ("prompt_tokens", "completion_tokens")
    return {
        "choices": [{"delta": delta, "finish_reason": choice.finish_reason}],
        "usage": {name: getattr(usage, name) for name in counts} if usage else None,
    }


def main(model: str, listening_fd: str) -> None:
    engine, listener = Engine(model), socket.socket(fileno=int(listening_fd))

    def accept() -> None:
        while True:
            threading.Thread(target=engine.serve, args=(listener.accept()[0],)).start()

    threading.Thread(target=accept).start()
    sys.stdin.buffer.read()
    # The host died without stopping us. The engine's threads would hold up an ordinary exit.
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
