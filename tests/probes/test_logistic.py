import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from support.errors import expect_error
from support.probe_problems import PERTURBATIONS, assert_matches_reference, make_problem
from support.reference_probe import compute_reference_scores
from threadpoolctl import threadpool_limits

from yeasayer.probes import logistic
from yeasayer.probes.logistic import fit_logistic


@pytest.fixture(autouse=True, scope="module")
def _limit_threads():
    with threadpool_limits(1):
        yield


@pytest.mark.parametrize("shape", [(3000, 1), (200, 30), (500, 200), (240, 240), (150, 900)])
@pytest.mark.parametrize(("separation", "positive_rate"), [(0, 0.5), (3, 0.1), (12, 0.5)])
def test_dense_fits_match_sklearn(shape, separation, positive_rate):
    assert_matches_reference(*make_problem(*shape, separation, positive_rate))


@pytest.mark.filterwarnings("ignore:::sklearn", "ignore:::scipy.optimize")
@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    trial_count=st.sampled_from([5, 20, 40, 130]),
    dimension_count=st.sampled_from([1, 3, 30, 110, 300]),
    separation=st.sampled_from([0, 3, 30]),
    positive_rate=st.sampled_from([0.1, 0.5]),
    perturb=st.sampled_from(PERTURBATIONS),
    seed=st.integers(0, 1000),
)
def test_dense_fits_match_sklearn_when_features_are_degenerate(
    trial_count, dimension_count, separation, positive_rate, perturb, seed
):
    features, labels, train_masks = make_problem(
        trial_count, dimension_count, separation, positive_rate, seed=seed
    )
    features = perturb(features, labels, np.random.default_rng(seed)).astype(np.float32)
    assert_matches_reference(features, labels, train_masks)


@pytest.mark.slow
@pytest.mark.parametrize("dimension_count", [960, 4096])
@pytest.mark.parametrize("separation", [0, 4, 12])
def test_dense_fits_match_sklearn_at_full_size(dimension_count, separation):
    assert_matches_reference(*make_problem(1200, dimension_count, separation))


@pytest.mark.parametrize("shape", [(150, 5000), (3200, 300)])
def test_sparse_fits_match_sklearn_without_standardization(shape):
    rng = np.random.default_rng(0)
    features = sparse.random_array(shape, density=0.02, format="csr", dtype=np.float32, rng=rng)
    labels = features @ rng.standard_normal(shape[1]) > 0.5
    assert_matches_reference(features, labels, np.arange(shape[0])[:, None] % 3 != np.arange(4))


def test_scores_tie_when_trials_have_no_training_feature():
    labels = np.arange(40) % 3 == 0
    train_masks = np.arange(40)[:, None] // 10 != np.arange(5)
    for features in (np.eye(40), sparse.csr_array(np.eye(40))):
        scores = fit_logistic(features, labels, train_masks).scores
        assert np.ptp(scores[:10, 0]) == 0
        assert np.ptp(scores[10:, 0]) > 0.1


@pytest.mark.parametrize("dimension_count", [5, 200])
def test_scores_are_zero_when_features_are_uninformative(dimension_count):
    features, _, _ = make_problem(300, dimension_count)
    labels = np.arange(300) % 3 == 0
    train_masks = np.arange(300)[:, None] // 60 != np.arange(5)
    noise = 1 + 1e-7 * np.random.default_rng(0).standard_normal(features.shape)
    constant, same_in_both_classes = features[0] * noise, features[np.arange(300) // 3]
    for uninformative in (constant, same_in_both_classes):
        assert not fit_logistic(uninformative.astype(np.float32), labels, train_masks).scores.any()


def test_single_class_fit_is_zero_and_does_not_affect_other_fits():
    features, labels, train_masks = make_problem(60, 5)
    train_masks[:, 1], train_masks[:, 3] = labels, False
    fits = assert_matches_reference(features, labels, train_masks)
    assert fits.weights.any(axis=0).tolist() == [True, False, True, False, True]
    assert not fit_logistic(features, labels, labels[:, None]).scores.any()


def test_batches_cover_every_fit(monkeypatch):
    monkeypatch.setattr(logistic, "MAX_BATCH_ELEMENTS", 150)
    assert_matches_reference(*make_problem(60, 5))
    assert_matches_reference(*make_problem(200, 5))


def test_held_out_features_do_not_affect_fit():
    features, labels, train_masks = make_problem(300, 150)
    perturbed = np.where(train_masks[:, :1], features, 1000 * features + 5)
    before, after = (
        fit_logistic(matrix, labels, train_masks).scores for matrix in (features, perturbed)
    )
    np.testing.assert_allclose(after[train_masks[:, 0], 0], before[train_masks[:, 0], 0], atol=1e-2)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_fit_logistic_rejects_non_finite_features(value):
    features, labels, train_masks = make_problem(30, 4)
    features[3, 2] = value
    with expect_error("NaN", parameter="dtype"):
        fit_logistic(features, labels, train_masks)


@pytest.mark.parametrize("rare_count", [1, 2, 9])
def test_dense_fits_match_sklearn_when_rows_are_nearly_all_identical(rare_count):
    rng = np.random.default_rng(rare_count)
    tokens = np.zeros(1300, dtype=int)
    tokens[rng.choice(1300, rare_count, replace=False)] = 1
    features = rng.normal(size=(2, 960)).astype(np.float32)[tokens]
    labels = (rng.random(1300) < 0.45) & (tokens == 0)
    train_masks = rng.random((1300, 12)) < 0.8
    scores = fit_logistic(features, labels, train_masks).scores
    for train_mask, actual in zip(train_masks.T[:3], scores.T, strict=False):
        expected = compute_reference_scores(
            features.astype(np.float64), labels, train_mask, slice(None)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-2)
