"""One judge behind a request queue."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from yeasayer.commands.judge.records import build_record
from yeasayer.commands.judge.result import Verdict
from yeasayer.commands.judge.run import Judge
from yeasayer.commands.serve.batcher import Batcher, QueueFullError
from yeasayer.commands.serve.config import ServeConfig
from yeasayer.commands.serve.decisions import build_fitted_question, list_fields
from yeasayer.commands.serve.errors import ApiError, log_failure
from yeasayer.commands.serve.metrics import Metrics
from yeasayer.commands.serve.responses import JsonObject
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import ModelConfig
from yeasayer.core.errors import InputError, ResourceError, ServerError

_PLACEHOLDER = "?"
_PUBLISHED_RULE_FIELDS = {"threshold", "abstain_above", "balanced_accuracy", "guarantee", "classes"}
_FAILURE_REASONS: dict[type[InputError], str] = {
    ServerError: "its inference server is unreachable or overloaded",
    ResourceError: "it ran out of memory or of another resource",
}


class ServedJudge:
    """Validates the rows of each request, and judges them in batches.

    Args:
        local_executor: The single thread that runs all judges without an inference server. They
            may share a tokenizer and weights, which are not thread-safe.
    """

    def __init__(
        self,
        name: str,
        judge: Judge,
        configs: ConfigSet,
        metrics: Metrics,
        local_executor: Executor,
    ) -> None:
        self.name, self.selected_rule = name, judge.runner.selected_rule
        self._judge, self._config, self._metrics = judge, configs[ServeConfig], metrics
        self._created_at = int(time.time())
        executor, max_workers = local_executor, 1
        if configs[ModelConfig].server is not None:
            max_workers = configs[ModelConfig].concurrency
            executor = ThreadPoolExecutor(max_workers)
        elif self.selected_rule.rule_file.model is not None:
            executor.submit(self._load_weights).result()
        self._batcher = Batcher(
            self._judge_batch,
            executor,
            max_workers=max_workers,
            max_batch_rows=self._config.max_batch_rows,
            max_queue_rows=self._config.max_queue_rows,
        )
        metrics.add_judge(
            name, self.selected_rule.drift_percentiles, lambda: self._batcher.queued_row_count
        )

    def describe_model(self) -> JsonObject:
        """Return the judge's entry in `/v1/models`."""
        selected_rule, prompt = self.selected_rule, self.selected_rule.rule_file.prompt
        return {
            "id": self.name,
            "object": "model",
            "created": self._created_at,
            "owned_by": "yeasayer",
            "question": build_fitted_question(selected_rule),
            "fields": list_fields(selected_rule),
            "optional_fields": prompt.optional if prompt else [],
            "repair": selected_rule.repair,
            "fingerprint": selected_rule.rule_file.fingerprint,
        } | selected_rule.rule.model_dump(include=_PUBLISHED_RULE_FIELDS)

    async def judge_rows(self, rows: Sequence[object], parameter: str) -> list[Verdict]:
        """Return the verdicts of one request, whose field `parameter` held `rows`."""
        records = self._build_records(rows, parameter)
        try:
            verdicts = await self._batcher.submit_rows(records)
        except QueueFullError:
            limit = self._config.max_queue_rows
            message = f"The queue is full; its limit is {limit:,} rows. Retry later."
            raise ApiError(429, "queue_full", message) from None
        except InputError as error:
            # Its message may quote a row of another request.
            reason = _FAILURE_REASONS.get(
                type(error), "its model rejects the requests, or is no longer the fitted one"
            )
            message = f"The judge {self.name!r} is unavailable: {reason}"
            log_failure(message, error)
            raise ApiError(503, "judge_unavailable", f"{message}.") from None
        self._metrics.record_verdicts(self.name, verdicts, self.selected_rule.drift_field)
        if all(verdict.doubt in ("empty", "invalid") for verdict in verdicts):
            message = f"No row can be judged. {verdicts[0].detail}"
            raise ApiError(422, "invalid_input", message, parameter)
        return verdicts

    def _build_records(self, rows: Sequence[object], parameter: str) -> list[Mapping[str, object]]:
        """Number the rows within their request, before they are merged with other requests."""
        if len(rows) > (limit := self._config.max_batch_rows):
            message = f"The request has {len(rows):,} rows, over the limit of {limit:,}. Split it."
            raise ApiError(413, "too_many_rows", message, parameter)
        rule_file, data_config = self.selected_rule.rule_file, self._judge.runner.data_config
        try:
            return [
                build_record(row, row_number, rule_file, data_config, allow_none=True)
                for row_number, row in enumerate(rows, start=1)
            ]
        except InputError as error:
            raise ApiError(422, "invalid_input", str(error), parameter) from None

    def _judge_batch(self, records: list[Mapping[str, object]]) -> list[Verdict]:
        self._metrics.record_batch(self.name, len(records))
        return self._judge.judge_batch(records)

    def _load_weights(self) -> None:
        """Judge a placeholder, because a backend loads and checks its weights on first use."""
        row: JsonObject = dict.fromkeys(list_fields(self.selected_rule), _PLACEHOLDER)
        if (prompt := self.selected_rule.rule_file.prompt) and prompt.messages:
            row[prompt.messages] = [{"role": "user", "content": _PLACEHOLDER}]
        self._judge.judge_batch([row])
