"""Metadata that is available only from a server's responses.

It is stored with each output, so that a resumed or fully cached run has it too.
"""

from collections.abc import Iterable, Mapping

import polars as pl
from pydantic import JsonValue

from yeasayer.core.errors import InputError, format_values


class MixedProvidersError(InputError):
    """A gateway routed requests for one model to several providers."""


def check_single_provider(providers: Iterable[str | None]) -> None:
    """Raise `MixedProvidersError` if `providers` holds two names. None is an unnamed provider."""
    names = sorted({provider for provider in providers if provider})
    if len(names) > 1:
        raise MixedProvidersError(
            f"Replies came from more than one provider: {format_values(names)}. Their margins "
            "differ, so one threshold cannot span them. Restrict the gateway to one provider, "
            "in its settings or with --extra-body, and run the audit with a new --out."
        )


def get_server_metadata(table: pl.DataFrame) -> dict[str, JsonValue]:
    """Return the provenance entries that the outputs in `table` record; none for local weights."""
    values = table.select(
        provider=pl.col("provider").drop_nulls().first(),
        top_logprobs_accepted=pl.col("top_logprobs_accepted").min(),
        top_logprobs_returned=pl.col("top_logprobs_returned").max(),
    ).row(0, named=True)
    return {name: value for name, value in values.items() if value is not None}


def describe_top_logprobs_limit(source: Mapping[str, JsonValue]) -> str | None:
    """Return a note if the server listed fewer tokens than the provenance `source` requested."""
    requested, accepted, returned = (
        source.get(f"top_logprobs_{stage}") for stage in ("requested", "accepted", "returned")
    )
    if not (isinstance(requested, int) and isinstance(returned, int) and returned < requested):
        return None
    limit = f"allows {accepted} and " if accepted != requested else ""
    return (
        f"Of the {requested} likeliest first tokens requested (--top-logprobs), the server "
        f"{limit}listed at most {returned}."
    )
