"""A sample of the tests that ``pytest -m cuda`` runs on a GPU. ``--stand-in`` sends any of them here."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.stand_in, pytest.mark.triton]

SAMPLE = {
    "tensor/test_checkpoints.py": ["test_linear_layer_tied_to_a_table_saves_plain_and_loads_converted"],
    "tensor/test_noise.py": ["test_deep_copy_that_trains_is_a_saved_run[cuda-{}]"],
    "tensor/test_modules.py": ["test_zch_table_keeps_its_ids_and_storage_through_a_cast"],
    "tensor/test_reads.py": [
        "test_embedding_matches_fp32[cuda-{}-torch.bfloat16-eager]",
        "test_max_norm_rescales_only_the_long_rows_that_are_read",
        "test_other_reads_and_their_gradients_match_fp32[cuda-linear-torch.bfloat16]",
    ],
    "tensor/test_scaled.py": [
        "test_a_view_sees_later_writes",
        "test_casts_moves_copies_and_new_data_stay_packed[cuda-torch.int4]",
    ],
    "tensor/test_stock_optimizers.py": ["test_repeated_id_gets_its_whole_gradient"],
    "tensor/test_subclass.py": ["test_tensor_itself_loads_with_weights_only"],
    "tensor/test_transforms.py": ["test_vmap_rounds_a_batch_as_one_tensor"],
    "tensor/test_writes.py": [
        "test_write_is_noticed_by_autograd",
        "test_plain_tensor_is_written_from_the_values",
    ],
    "test_quantize.py": [
        "test_fp16_overflow_is_refused_by_name_before_anything_is_converted",
        "test_noise_depends_on_the_seed_and_the_table_but_not_on_torch",
        "test_tie_survives_and_gets_both_gradients",
    ],
    "torchrec/test_converted.py": ["test_options_that_are_set_on_a_table_later_are_obeyed"],
    "torchrec/test_freezing.py": ["test_features_may_have_batch_sizes_of_their_own"],
    "torchrec/test_modules.py": [
        "test_pooled_outputs_and_gradients_are_torchrecs[cuda-sum]",
        "test_sequence_outputs_and_gradients_are_torchrecs",
    ],
    "torchrec/test_swap.py": ["test_a_table_that_keeps_its_values_gets_the_whole_capacity"],
}


class Outcomes:
    def __init__(self):
        self.reports = []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.reports.append(report)


def test_the_sample_passes_on_the_stand_in():
    folder, outcomes = Path(__file__).parents[1], Outcomes()
    names = [f"{folder / file}::{name}" for file, own in SAMPLE.items() for name in own]
    status = pytest.main(["--stand-in", "-m", "cuda", "-p", "no:cacheprovider", "-q", *names], [outcomes])
    assert not [report.longreprtext for report in outcomes.reports if report.failed]
    assert status == 0 and sum(report.passed for report in outcomes.reports) >= len(names)
