import inspect
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn.ensemble import RandomForestClassifier
from support.errors import expect_error

import yeasayer
from yeasayer.core.base_config import ConfigSet
from yeasayer.core.configs import AnalysisConfig, DataConfig, InferenceConfig, ModelConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("limit", "10"),
        ("limit", 0),
        ("limit", True),
        ("seed", -1),
        ("seed", 1.5),
        ("states", "no"),
        ("drop", [["nested"]]),
        ("prompt_file", 3),
        ("timeout", float("nan")),
        ("base_rate", 1),
        ("intervals", "exact"),
        ("max_new_tokens", 32_769),
        ("fail_under", 2),
    ],
)
def test_audit_names_parameter_and_value_when_option_is_invalid(name, value):
    with expect_error(repr(value), parameter=name) as caught:
        yeasayer.audit("no-such-model", "facts", **{name: value})
    assert caught.value.parameters == {name}


def test_audit_suggests_option_when_name_is_unknown():
    with expect_error("'max_new_token'", "'max_new_tokens'"):
        yeasayer.audit("no-such-model", "facts", max_new_token=None)


def test_config_set_rejects_unselected_field():
    with expect_error("'limit'"):
        ConfigSet({"limit": 5}, [DataConfig.select_fields("seed")])


def test_config_treats_none_as_unset():
    config = DataConfig(seed=None, limit=5)
    assert (config.seed, config.model_fields_set) == (0, {"limit"})
    assert config.replace(limit=None, seed=0).get_options() == {"seed": 0}


def test_config_is_frozen():
    with pytest.raises(ValidationError):
        DataConfig().seed = 1


def test_config_converts_numpy_values_containers_and_paths():
    options = {
        "limit": np.int64(5),
        "drop": (np.int8(2), "x"),
        "merge": {np.int64(2): True},
        "layers": range(2),
        "states": np.False_,
        "encoder": Path("encoder"),
    }
    assert repr(ConfigSet(options, [InferenceConfig, DataConfig]).options) == repr(
        {
            "limit": 5,
            "drop": [2, "x"],
            "merge": {2: True},
            "layers": [0, 1],
            "states": False,
            "encoder": "encoder",
        }
    )


def test_analysis_config_keeps_estimator_and_serializes_its_name():
    estimator = RandomForestClassifier()
    config = AnalysisConfig(methods=estimator)
    assert config.methods is estimator
    assert config.model_dump()["methods"] == ["RandomForestClassifier"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0), ({"reason": True}, 256), ({"reason_tokens": 8}, 8), ({"reason_tokens": 256}, 256)],
)
def test_reasoning_budget_follows_either_option(options, expected):
    assert InferenceConfig(**options).reasoning_budget == expected


@pytest.mark.parametrize(
    ("ray", "device", "expected"),
    [(None, "cuda:1", "cuda:1"), ("auto", "cpu", "cpu"), ("auto", "cuda", None)],
)
def test_local_device_excludes_gpus_of_cluster(ray, device, expected):
    assert ModelConfig(ray=ray, device=device).local_device == expected


def test_model_config_dump_omits_connection_settings():
    config = ModelConfig(server="secret-url", api_key_env="secret-name", ray="secret-address")
    assert "secret" not in str(config.model_dump())


def test_public_function_lists_options_in_signature_and_docstring():
    assert inspect.signature(yeasayer.audit).parameters["max_new_tokens"].default == 16
    assert DataConfig.model_fields["limit"].description in yeasayer.audit.__doc__
