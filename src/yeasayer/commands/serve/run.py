"""Load the judges, and run the HTTP server until a signal stops it."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import uvicorn

from yeasayer.backends.factory import share_checkpoints
from yeasayer.commands.judge import summary
from yeasayer.commands.judge.run import Judge
from yeasayer.commands.serve.access import bind_socket, read_auth_key
from yeasayer.commands.serve.app import Api
from yeasayer.commands.serve.config import SERVE_OPTIONS, ServeConfig
from yeasayer.commands.serve.metrics import Metrics
from yeasayer.commands.serve.served_judge import ServedJudge
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.errors import InputError, format_values

# Longer than the idle timeout of common clients and load balancers, so that they close first.
_KEEP_ALIVE_SECONDS = 75


class JudgeServer:
    """Binds its port and loads the judges of `runs`. `run` then answers requests.

    Attributes:
        url: The scheme, the host and the bound port.
        app: The ASGI application.
    """

    def __init__(self, runs: Sequence[Path], **options: Any) -> None:
        configs = ConfigSet(options, SERVE_OPTIONS)
        config, metrics = configs[ServeConfig], Metrics()
        names, key = _resolve_names(runs, config.name), read_auth_key(config.auth_key_env)
        judge_options = {
            name: value for name, value in options.items() if name not in ServeConfig.model_fields
        }
        with ExitStack() as stack:
            # Bind first, so that a port in use is reported before the weights load.
            self._socket = bind_socket(config.host, config.port, has_key=key is not None)
            stack.enter_context(self._socket)
            # A judge's warnings quote the first row that caused each of them.
            logger = logging.getLogger(summary.__name__)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            executor = stack.enter_context(ThreadPoolExecutor(1))
            with share_checkpoints():
                judges = [Judge(run, **judge_options) for run in runs]
            # Weights load only now, when it is known which judges share them.
            self.judges = {
                name: ServedJudge(name, judge, configs, metrics, executor)
                for name, judge in zip(names, judges, strict=True)
            }
            self._resources = stack.pop_all()
        host = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        self.app = Api(self.judges, metrics, key, config.max_request_kib * 1024).build_app()
        self._server = uvicorn.Server(
            uvicorn.Config(
                self.app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=config.drain_timeout,
            )
        )

    def run(self) -> None:
        """Serve until SIGTERM, SIGINT or `stop`, and then finish the accepted requests."""
        # uvicorn raises the signal again after it has drained.
        with self._resources, suppress(KeyboardInterrupt):
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `run` drain and return. It is thread-safe."""
        self._server.should_exit = True


def _resolve_names(runs: Sequence[Path], names: list[str] | None) -> list[str]:
    if names is None:
        # `Path.resolve` would replace the name of a symbolic link, such as "latest".
        paths = [Path(os.path.abspath(run)) for run in runs]  # noqa: PTH100
        names = [path.parent.name if path.is_file() else path.name for path in paths]
    if len(names) != len(runs):
        raise InputError(
            f"--name must be given once for each run; got {len(names)} for {len(runs)} runs."
        )
    if len({*names}) < len(names) or not all(name and name.isprintable() for name in names):
        raise InputError(
            f"The judges' names must be distinct and printable; got {format_values(names)}. Give "
            "each run a --name."
        )
    return names
