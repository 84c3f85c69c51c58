"""One audited rule with its model and caches, which creates a scorer for each job."""

import os
from contextlib import suppress
from dataclasses import replace
from threading import Lock
from typing import Literal
from weakref import WeakKeyDictionary

from yeasayer.backends.factory import ModelSource
from yeasayer.commands.judge.analysis.verdicts import adjust_base_rate
from yeasayer.commands.judge.audited_rule import AuditedRule
from yeasayer.commands.judge.cache import MAX_MEMORY_OUTPUTS, MemoryCache
from yeasayer.commands.judge.config import JudgeConfig
from yeasayer.commands.judge.job_input import JobInput
from yeasayer.commands.judge.model_judge import ModelJudge
from yeasayer.commands.judge.pair_scorer import ImportedPairScorer
from yeasayer.commands.judge.rule_selection import create_fitted_backend
from yeasayer.commands.judge.scorers import ImportedScorer, ModelScorer, Scorer, TextScorer
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import DataConfig, ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.options import check_options_unset
from yeasayer.core.workers import HasWorkers
from yeasayer.storage.manifest import MANIFEST_FILENAME
from yeasayer.storage.output_cache import OUTPUT_CACHE_DIRECTORY
from yeasayer.storage.paths import DefaultDirectory, RunDestination, resolve_run_directory
from yeasayer.storage.run_directory import RunDirectory

type Store = RunDestination | Literal[False]

# Workers are idle between batches, and each batch must have partitions for all of them.
_CLUSTER_BATCH_MULTIPLE = 8
# Encoding mutates a fast tokenizer's settings, so all judges that share one also share a lock.
_TOKENIZER_LOCKS: WeakKeyDictionary[object, Lock] = WeakKeyDictionary()


class RuleRunner:
    """Verifies the fitted model once, and applies the rule in any number of concurrent jobs.

    Attributes:
        data_config: The options that select columns, with the rule's defaults.
        model: The model as the caller or the audit named it, or None if the rule runs none.
    """

    def __init__(
        self,
        audited_rule: AuditedRule,
        model: ModelSource | None,
        store: Store,
        configs: ConfigSet,
    ) -> None:
        self.audited_rule, self._store = audited_rule, store
        self.selected_rule = selected_rule = audited_rule.selected_rule
        rule_file, config = selected_rule.rule_file, configs[DataConfig]
        if (base_rate := configs[JudgeConfig].base_rate) is not None:
            adjusted_rule = adjust_base_rate(selected_rule.rule, base_rate)
            self.selected_rule = replace(selected_rule, rule=adjusted_rule)
        if rule_file.prompt is None:
            config = config.replace(margin_column=config.margin_column or rule_file.margin_column)
        else:
            check_options_unset(config.get_options("margin_column"), "where a model is run")
        if rule_file.prompt is None or rule_file.prompt.messages is None:
            check_options_unset(
                config.get_options("messages"), "with a rule that was fitted without it"
            )
        elif config.messages is None:
            config = config.replace(messages=rule_file.prompt.messages)
        self.data_config = config
        self.model = audited_rule.model_name if model is None else model
        self._model_judge, self._run_directory = None, None
        self._cluster_backend: HasWorkers | None = None
        if audited_rule.model_name is None:
            names = [*([] if model is None else ["model"]), *configs[ModelConfig].get_options()]
            check_options_unset(
                names,
                "with a rule that was fitted on imported margins"
                if selected_rule.classifier is None
                else "with a text classifier, which runs no language model",
            )
            return
        lock = Lock()
        if isinstance(model, tuple) and len(model) == 2:
            with suppress(TypeError):  # Not a tokenizer; `create_fitted_backend` reports that.
                lock = _TOKENIZER_LOCKS.setdefault(model[1], lock)
        if store and not isinstance(store, DefaultDirectory):
            self._run_directory = RunDirectory(store)
        with lock:
            backend = create_fitted_backend(
                audited_rule.model_name, rule_file, model, configs[ModelConfig]
            )
        if isinstance(backend, HasWorkers):
            backend.keeps_workers = True
            self._cluster_backend, self._cluster_lock = backend, lock
        memory_cache = None if store is False else MemoryCache(MAX_MEMORY_OUTPUTS)
        self._model_judge = ModelJudge(self.selected_rule, backend, memory_cache, lock)

    @property
    def token_count(self) -> int | None:
        """The tokens of all uncached requests so far, or None if the rule runs no model."""
        return self._model_judge.token_count if self._model_judge else None

    def stop_workers(self) -> None:
        """Stop the workers of a cluster, after the batch in progress."""
        if self._cluster_backend is not None:
            with self._cluster_lock:
                self._cluster_backend.stop_workers()

    def create_scorer(
        self,
        job_input: JobInput,
        states: object = None,
        *,
        is_resumable: bool = False,
        limit_failures: bool = False,
    ) -> Scorer:
        """Resolve the rule's columns in `job_input`.

        Args:
            is_resumable: Cache the model's outputs on disk, unless caching is disabled.
        """
        selected_rule, config = self.selected_rule, self.data_config
        if selected_rule.rule_file.prompt is None:
            if selected_rule.rule_file.pair:
                return ImportedPairScorer(
                    selected_rule, job_input, config, states, is_whole_table=limit_failures
                )
            return ImportedScorer(selected_rule, job_input, config, states)
        check_options_unset([] if states is None else ["states"], "where a model is run")
        if self._model_judge is None:
            return TextScorer(selected_rule, job_input, config)
        scorer = ModelScorer(
            selected_rule, job_input, config, self._model_judge, limit_failures=limit_failures
        )
        scorer.run_directory = self._run_directory
        if self._cluster_backend is not None:
            scorer.batch_size *= _CLUSTER_BATCH_MULTIPLE
        if is_resumable and self._run_directory is None and self._store is not False:
            self._open_job_directory(scorer)
        return scorer

    def _open_job_directory(self, scorer: ModelScorer) -> None:
        """Give `scorer` the first writable run directory from which its job can resume.

        It is opened once per job, so that the index of its output cache is freed afterwards.
        """
        model, path = self.selected_rule.rule_file.model, self.audited_rule.path
        assert model is not None
        directory = path and (path if path.is_dir() else path.parent)
        candidates: list[RunDestination] = (
            [directory] if directory and (directory / MANIFEST_FILENAME).exists() else []
        )
        if self._store:
            candidates.append(self._store)
        for candidate in candidates:
            run_directory = resolve_run_directory(candidate, [model.name, "judge"])
            with suppress(InputError):
                run_directory.initialize_directory()
                shard_directory = run_directory.path / OUTPUT_CACHE_DIRECTORY
                if os.access(
                    shard_directory if shard_directory.exists() else run_directory.path, os.W_OK
                ):
                    scorer.run_directory = run_directory
                    return
        if candidates:
            scorer.notes += ("No run directory was writable, so this job could not have resumed.",)
