"""`harness plan`: printing the estimate of a config's memory and traffic. It starts no ranks, and writes no files."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from harness.cli import jobs, leftovers, project, settings
from harness.config.schema import EngineConfig
from harness.reporting.tables import format_number, format_table


def run(composed: DictConfig) -> None:
    """Print the estimate for `composed`, the config that Hydra has composed."""
    settings.typed("plan", settings.resolve(composed)[0])  # Refuse a bad config before the slow import of torch.
    jobs.preload()
    hydra = HydraConfig.get()
    for note in [*project.current().notes(hydra.runtime.choices), *leftovers.drop(composed, hydra).notes]:
        print(f"note: {note}")
    config, _ = settings.typed("plan", settings.resolve(composed)[0])
    jobs.check_targets("plan", config)

    from harness.jobs.plan import estimate, fitting_mesh, usable_bytes

    found = estimate(config)
    ranks, card = config.plan.world_size, config.plan.memory_gib
    sharding = "" if found.engine.sharding == config.engine.sharding else f" with {found.engine.sharding}"
    mesh = "".join(f", {name}={size}" for name, size in _mesh_of(found.engine).items() if size > 1)
    print(f"{found.parameters:,} parameters on {ranks} rank(s), {found.engine.name}{sharding}{mesh}, {found.precision}")
    print(f"each rank runs {found.accumulation} micro-batch(es) of {found.micro_batch} sample(s) a step\n")
    if (idle := ranks - config.trainer.batch_size * found.engine.tp_size * found.engine.cp_size) > 0:
        print(f"a batch of {config.trainer.batch_size} leaves {idle} of the {ranks} ranks idle\n")
    sizes = found.memory | {"peak": found.peak} | found.host_memory
    rows = [[name, format_number(size / 2**30)] for name, size in sizes.items()]
    print(format_table(["at one rank's peak", "GiB"], rows))
    print(f"\neach rank sends {format_number(found.traffic / 2**30)} GiB a step, and receives as much")
    fits = found.peak <= usable_bytes(config)
    print(f"{'fits' if fits else 'does not fit'} a card of {card:g} GiB, allowing 10% and 2 GiB for what is left out:")
    print("the CUDA context, NCCL's buffers, kernel workspaces and fragmentation. Compilation is not modelled.")
    if fits:
        return
    print(found.advice, flush=True)
    if (other := fitting_mesh(config, found.micro_batch)) is None:
        print("No mesh of these ranks fits either.")
        return
    before = _mesh_of(found.engine)
    overrides = [f"engine={other.engine.name}"] if other.engine.name != found.engine.name else []
    overrides += ["engine.schedule=auto"] if found.engine.schedule == "on_demand" else []
    overrides += [f"engine.{name}={size}" for name, size in _mesh_of(other.engine).items() if size != before[name]]
    peak, traffic = (format_number(size / 2**30) for size in (other.peak, other.traffic))
    print(f"Of the meshes that fit, this one sends the least, {traffic} GiB a step, and has a peak of {peak} GiB:")
    print(" ", *overrides, f"trainer.micro_batch_size={other.micro_batch}")


def _mesh_of(engine: EngineConfig) -> dict[str, int]:
    return {"tp_size": engine.tp_size, "cp_size": engine.cp_size, "ep_size": engine.ep_size}
