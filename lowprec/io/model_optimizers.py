"""A model's optimizers by the names of the parameters that they train, and their options."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec.distributed.ranks import Ranks
from lowprec.integrations.in_backward import optimizers_of
from lowprec.integrations.optimizer_hooks import weights_of
from lowprec.integrations.tensors import tree_map_only
from lowprec.io.formats.saved_model import FUSED
from lowprec.io.model_parts import flattened, is_sharded, is_stock_sharded
from lowprec.io.optimizer_wrappers import Optimizers, Wrappers, inner_of, is_fused, layers_of

Options = dict[str, Any]

# How an optimizer runs is the loading program's choice.
_UNSAVED_OPTIONS = ("params", "param_names", "sparse_step", "state_dtype", "foreach", "fused", "capturable")


class ModelOptimizers:
    """The optimizers that were given, and those that step inside the model, without their wrappers.

    Attributes:
        weights: The model's parameters by name, but for FBGEMM's tables.
        trainers: The optimizer of each of those that has one.
        fused_state: The tensors in which FBGEMM keeps its optimizers' state, by their saved keys.
    """

    def __init__(self, optimizer: Optimizers, root: nn.Module) -> None:
        self.weights: dict[str, Tensor] = dict(root.named_parameters())
        self.fused_state: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}  # of all that a group may hold, by id
        self.is_given = optimizer is not None
        own = [each for path, module in root.named_modules() for each in self._take_module(path, module)]
        own += [each for weight in self.weights.values() for each in optimizers_of(weight)]
        given = list(layers_of(optimizer))
        layers = list({id(layer): layer for layer in (*given, *layers_of(own))}.values())
        self.wrappers = Wrappers(given, self.weights)
        self._leaves = [layer for layer in layers if not inner_of(layer) and layer.param_groups]
        self._names |= {id(weight): name for name, weight in self.weights.items()}
        self.trainers = self._trainers()

    def name_of(self, weight: Tensor) -> str:
        """Return the name of one of the model's parameters."""
        return self._names[id(weight)]

    def trainer_of(self, weight: Tensor) -> Optimizer | None:
        """Return the optimizer of one of the model's parameters."""
        return self.trainers.get(self.name_of(weight))

    def options(self, ranks: Ranks) -> dict[str, Options]:
        """Return the options of each parameter. A rank knows only those of FBGEMM's tables that it holds."""
        own: dict[str, Options] = {}
        for group, names in self._groups():
            options = {key: value for key, value in group.items() if key not in _UNSAVED_OPTIONS}
            own |= dict.fromkeys(names, tree_map_only(Tensor, Tensor.cpu, options))
        return {name: options for each in reversed(ranks.gather(own)) for name, options in each.items()}

    def prepare_options(
        self, saved: object, saved_names: Mapping[str, str], skipped: set[str], strict: bool
    ) -> Callable[[], None]:
        """Return what gives each group the options of its parameters, but for the ``skipped`` ones."""
        by_name = self._by_name(saved, strict) if isinstance(saved, list) else saved or {}
        assert isinstance(by_name, Mapping)
        by_name = {**by_name, **{own: by_name[name] for own, name in saved_names.items() if name in by_name}}
        updates = []
        for group, names in self._groups() if self.is_given and by_name else ():
            known = [name for name in names if name in by_name and name not in skipped]
            if others := [name for name in known if repr(by_name[name]) != repr(by_name[known[0]])]:
                raise ValueError(
                    f"{known[0]} and {others[0]} are in one parameter group, but were saved with different "
                    f"options, {by_name[known[0]]} and {by_name[others[0]]}; put them in separate groups"
                )
            updates += [(group, by_name[known[0]])] if known else []

        def restore() -> None:
            for group, options in updates:
                for key, value in options.items():
                    own = group.get(key)  # a tensor may be on a device, and in a captured graph
                    group[key] = (
                        own.fill_(float(value)) if isinstance(own, Tensor) and not own.dim() else value
                    )
            self.wrappers.after_loading()
            for leaf in filter(is_fused, self._leaves):
                leaf.step()  # all that this does is to pass the rate on to FBGEMM

        return restore

    def _take_module(self, path: str, module: nn.Module) -> list[Optimizer]:
        """Return the optimizer that steps inside ``module``, if any."""
        prefix, fused = f"{path}.".lstrip("."), getattr(module, "fused_optimizer", None)
        if is_stock_sharded(module):
            state = module.state_dict(prefix=prefix)
            for name, weight in module.named_parameters(prefix=path):
                if name in state and not is_sharded(state[name]):
                    self.weights[name] = weight  # a data-parallel table, or a feature processor
                else:
                    self.weights.pop(name, None)
                    self._names[id(weight)] = name
            if fused is not None:
                self._names |= {id(table): prefix + name for name, table in fused.params.items()}
                for name, state in fused.state_dict()["state"].items():
                    self.fused_state |= flattened(FUSED + prefix + name, state)
        return [fused] if isinstance(fused, Optimizer) else []

    def _trainers(self) -> dict[str, Optimizer]:
        trainers: dict[str, Optimizer] = {}
        for leaf in (leaf for leaf in self._leaves if not is_fused(leaf)):
            if strays := [weight for weight in weights_of(leaf) if id(weight) not in self._names]:
                raise ValueError(
                    f"the optimizer trains {len(strays)} parameters that are not in the model; pass a "
                    "module that has them all, and make the optimizer after adapt and shard"
                )
            for name in (self._names[id(weight)] for weight in weights_of(leaf)):
                if name not in self.weights and not self._steps_in_backward(name):
                    raise ValueError(f"cannot save optimizer state for {name}, which torchrec's sharder made")
                if name in self.weights and (in_backward := optimizers_of(self.weights[name])):
                    trainers[name] = in_backward[0]  # no other ever sees a gradient for it
                elif name in self.weights and trainers.setdefault(name, leaf) is not leaf:
                    raise ValueError(f"two of the optimizers train {name}; pass only one of them")
        return trainers

    def _steps_in_backward(self, name: str) -> bool:
        fused = (leaf for leaf in self._leaves if is_fused(leaf))
        return any(self._names.get(id(table)) == name for leaf in fused for table in weights_of(leaf))

    def _groups(self) -> list[tuple[Options, list[str]]]:
        """Return each parameter group, with the names of those that it does train."""
        groups = []
        for leaf in self._leaves:
            for group in leaf.param_groups:
                names = (self._names.get(id(weight)) for weight in group["params"])
                own = [name for name in names if name and (is_fused(leaf) or self.trainers.get(name) is leaf)]
                groups.append((group, own))
        return groups

    def _by_name(self, saved: list[list[Options]], strict: bool) -> dict[str, Options]:
        """Formats 1 and 2 have options by the place of their group, and none for FBGEMM."""
        flat = [options for leaf in saved for options in leaf]
        groups = [names for _, names in self._groups() if not names or names[0] in self.weights]
        if len(flat) == 1:
            flat *= len(groups)
        if groups and flat and len(flat) != len(groups) and strict:
            raise ValueError(
                f"the checkpoint's optimizers have {len(flat)} parameter groups, but those given have "
                f"{len(groups)}; pass the same optimizers, or strict=False to keep the options that they have"
            )
        pairs = zip(groups, flat, strict=True) if len(flat) == len(groups) else ()
        return {name: options for names, options in pairs for name in names}
