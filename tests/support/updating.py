from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.optimizers import ConfiguredOptimizer
from genk8s_trainers.engine.updater import Updater


def configured_updater(model, decays, config):
    """The updater of a task that leaves the optimiser to the settings."""
    return Updater(ConfiguredOptimizer(dict(model.named_parameters()), decays, config.optim), config, Layout(model))
