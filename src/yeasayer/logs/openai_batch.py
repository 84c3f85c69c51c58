"""Read the output file of OpenAI's Batch API, and join it to a table of labels."""

from typing import Any

import polars as pl
from pydantic import BaseModel, ValidationError

from yeasayer.core.errors import InputError, format_values
from yeasayer.logs.log import Generation, Log, build_generation_log
from yeasayer.tables.cells import RecordStream
from yeasayer.tables.table import Table


class _Response(BaseModel):
    status_code: int
    body: dict[str, Any] | None = None


class _BatchRecord(BaseModel):
    custom_id: str
    response: _Response | None
    error: Any = None


class _ContentPart(BaseModel):
    text: str = ""
    refusal: str = ""
    logprobs: list[Any] | None = None


class _OutputItem(BaseModel):
    type: str
    content: list[_ContentPart] | None = None


class _ResponsesBody(BaseModel):
    """The response body of /v1/responses."""

    output: list[_OutputItem]
    error: Any = None
    incomplete_details: dict[str, Any] | None = None

    def to_chat_completion(self) -> dict[str, Any]:
        parts = [
            part for item in self.output if item.type == "message" for part in item.content or ()
        ]
        reason = (self.incomplete_details or {}).get("reason")
        reason = "length" if reason == "max_output_tokens" else reason
        choice = {
            "message": {"content": "".join(part.text or part.refusal for part in parts)},
            "logprobs": {"content": [entry for part in parts for entry in part.logprobs or ()]},
            "finish_reason": "error" if self.error else reason,
        }
        return {"choices": [choice]}


def read_batch(records: RecordStream, labels: Table | None) -> Log:
    """Return a log in the row order of `labels`, as the order of the output file is arbitrary."""
    generations: dict[str, Generation | None] = {}
    for row_number, record in records.numbered_records:
        location = f"{records.unit} {row_number} of {records.name}"
        try:
            batch_record = _BatchRecord.model_validate(record)
            generation = _extract_generation(batch_record)
        except ValidationError as error:
            field = format_values([".".join(map(str, error.errors()[0]["loc"])) or "record"])
            raise InputError(
                f"The {field} in {location} does not match the batch output schema of chat "
                "completions, completions or responses. Pass the unmodified output file."
            ) from error
        # A request that failed and was retried occurs twice.
        previous = generations.get(batch_record.custom_id)
        if previous and generation:
            raise InputError(
                f"Duplicate reply for the custom_id {format_values([batch_record.custom_id])} in "
                f"{location}. Keep one reply for each request."
            )
        generations[batch_record.custom_id] = previous or generation

    if labels is None:
        labels = Table.from_frame(
            records.name, pl.DataFrame({"custom_id": list(generations)}), "request"
        )
    ids = _get_custom_ids(labels)
    labeled_ids = set(ids)
    if unlabeled_ids := [
        custom_id
        for custom_id, reply in generations.items()
        if reply and custom_id not in labeled_ids
    ]:
        raise InputError(
            f"{labels.name} has no row for the custom_id {format_values(unlabeled_ids, 3)} of "
            f"{records.name}. Add a row for each reply; rows with an empty label can be excluded "
            "with --drop ''."
        )
    return build_generation_log(
        labels, [generations.get(custom_id) for custom_id in ids], has_prompts=False
    )


def _extract_generation(batch_record: _BatchRecord) -> Generation | None:
    from yeasayer.backends.openai_api.responses import OpenAIResponse

    if (
        batch_record.error
        or batch_record.response is None
        or batch_record.response.status_code != 200
    ):
        return None
    body = batch_record.response.body or {}
    if "output" in body:
        body = _ResponsesBody.model_validate(body).to_chat_completion()
    reply = OpenAIResponse.model_validate(body).to_completion()
    if reply.failure:
        return None
    return Generation(
        reply.text, reply.top_logprobs, reply.is_truncated, tokens=reply.parse_tokens()
    )


def _get_custom_ids(labels: Table) -> list[str]:
    id_columns = labels.find_columns(["custom_id", "id"])
    ids = labels.frame[
        id_columns[0] if id_columns else labels.resolve_column("custom_id", "a batch's output")
    ]
    if (duplicate_mask := ~ids.is_first_distinct()).any():
        raise InputError(
            f"Duplicate id {format_values(ids.filter(duplicate_mask)[:1])} in "
            f"{labels.describe_first_row(duplicate_mask)}. Keep one row for each request."
        )
    return ids.to_list()
