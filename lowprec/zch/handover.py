"""Refusing to put a ZCH table's rows in a stock table, where each id would read another's."""

import sys
from collections.abc import Collection

from lowprec.compat.hooks import once
from lowprec.compat.inference import check_checkpoint_loads


def check_ids_go_with_rows(saved: Collection[str], wanted: Collection[str]) -> None:
    """Raise if the ``wanted`` keys take a ZCH table's rows from the ``saved`` ones, but not its ids."""
    for key in wanted:
        prefix = key.removesuffix("weight")
        is_zch = prefix != key and all(prefix + name in saved for name in ("ids", "occupied", "last_delta"))
        if is_zch and prefix + "ids" not in wanted:
            raise ValueError(
                f"{key} is a ZCH table's, whose rows are not in the order of their ids, so without "
                f"{prefix}ids each id would read another's row. Serve lowprec.freeze(model), or fill a "
                "stock model with lowprec.torchrec.copy_to_stock(model, stock)."
            )


def guard_checkpoints() -> None:
    """Have ``torch.distributed.checkpoint`` make that check, if the program uses it."""
    if "torch.distributed.checkpoint" in sys.modules:
        once(check_checkpoint_loads, check_ids_go_with_rows)
