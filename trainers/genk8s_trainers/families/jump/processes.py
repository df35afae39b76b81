"""The two ways to destroy data and make them again: Poisson thinning, and Gaussian noise.

Schedules are computed in float64, and cast to float32 where they meet data. Autocast touches only the network.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.jump.schedules import Schedule

Network = Callable[[Tensor, Tensor], Tensor]
"""Takes inputs, and a time for each or one for all."""

_FLOOR = 1e-12
_GREATEST_RATE = 1e18
_GREATEST_LOG_RATIO = 20.0
_GAUSSIAN_LOSSES: dict[str, Callable[..., Tensor]] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.smooth_l1_loss}


def divergence(a: Tensor, b: Tensor) -> Tensor:
    """KL from Poisson(a) to Poisson(b)."""
    return b - a + a * (a.clamp(min=_FLOOR).log() - b.clamp(min=_FLOOR).log())


class Process(nn.Module, ABC):
    alphas: Tensor

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule, self.settings = schedule, schedule.settings
        self.register_buffer("alphas", torch.tensor(schedule.alphas, dtype=torch.float64).clamp(max=1), False)

    def draw_times(self, x: Tensor) -> Tensor:
        if self.settings.continuous:
            return torch.rand(len(x), dtype=torch.float64, device=x.device)
        return torch.randint(self.settings.timesteps, (len(x),), device=x.device)

    @abstractmethod
    def losses(self, network: Network, x: Tensor, t: Tensor) -> Tensor:
        """The loss of each sample, at its own time."""

    @abstractmethod
    def chain(self, network: Network, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        """From the noisiest step to the cleanest: the prediction, and the state after it on the data's scale."""

    def _steps(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each step of the sampler, from the noisiest, with the time that the network was given for it in
        training.
        """
        count, device = self.settings.timesteps, self.alphas.device
        indices = torch.arange(count, device=device)
        times = (indices + 1).double() / count if self.settings.continuous else indices
        return ((index, times[index : index + 1]) for index in reversed(range(count)))

    def _self_conditioned(self, network: Network, y: Tensor, t: Tensor, to_data: Callable[[Tensor], Tensor]) -> Tensor:
        """Self-conditioning: append the network's own prediction to a share of the inputs, and zeros to the rest."""
        if not self.settings.p_self_cond:
            return y
        with torch.no_grad():
            guess = to_data(network(torch.cat([y, torch.zeros_like(y)], 1), t))
        # Autocast would reuse that pass's copies of the weights, which carry no gradient.
        torch.clear_autocast_cache()
        is_kept = torch.rand(len(y), device=y.device) < self.settings.p_self_cond
        return torch.cat([y, guess * _per_sample(is_kept, y)], 1)

    def _joined(self, y: Tensor, guess: Tensor) -> Tensor:
        return torch.cat([y, guess], 1) if self.settings.p_self_cond else y

    def _clipped(self, prediction: Tensor) -> Tensor:
        return _clamped(prediction, self.settings.clip_min, self.settings.clip_max)


class Jumps(Process):
    shares_counts = True
    """For scalar data the prediction depends only on the count, so the sampler runs the network once per distinct
    count.
    """

    def alpha_and_delta(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the share of signal alpha at `t`, and lambda (alpha_before - alpha), which scales the next jump's
        rate.
        """
        if t.is_floating_point():
            earlier = (t - 1 / self.settings.timesteps).clamp(min=0)
            before, alpha = self.schedule.curve(earlier, torch), self.schedule.curve(t, torch)
        else:
            before, alpha = self.alphas[t], self.alphas[t + 1]
        return alpha, self.schedule.solved.lbd * (before - alpha).clamp(min=0)

    def losses(self, network: Network, x: Tensor, t: Tensor) -> Tensor:
        alpha, delta = self.alpha_and_delta(t)
        rate, delta = _per_sample(self.schedule.solved.lbd * alpha, x), _per_sample(delta, x)
        z = torch.poisson(rate * x)
        y = self._self_conditioned(network, self._input(z, rate), t, lambda output: self._to_data(output, z, rate))
        prediction = self._to_data(network(y, t), z, rate)
        match self.settings.loss:
            case "kl":
                loss = divergence(delta * x, delta * prediction)
            case "kl_rev":
                loss = divergence(delta * prediction, delta * x)
            case "kl_alpha":
                loss = _per_sample(alpha.sqrt(), x) * divergence(x, prediction)
            case _:
                loss = divergence(x, prediction)
        return loss.flatten(1).mean(1)

    def chain(self, network: Network, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        lbd, device = self.schedule.solved.lbd, self.alphas.device
        alphas, deltas = self.alpha_and_delta(torch.arange(self.settings.timesteps, device=device))
        rates, deltas = (lbd * alphas).float(), deltas.float()
        z = guess = prediction = torch.zeros(shape, device=device)
        is_shared = self.shares_counts and shape[1:] == (1,) and not self.settings.p_self_cond
        for done, (index, t) in enumerate(self._steps()):
            before = prediction
            if self.settings.p_self_cond:
                guess = prediction.lerp(guess, self.settings.momentum)
            counts, places = z.unique(return_inverse=True) if is_shared else (z, None)
            counts = counts.view(-1, *shape[1:])
            output = network(self._joined(self._input(counts, rates[index]), guess), t)
            prediction = self._clipped(self._to_data(output, counts, rates[index]))
            prediction = prediction if places is None else prediction.flatten()[places]
            jump = deltas[index] * prediction
            if self.settings.trapezoid and done % 2:
                # A jump takes the rate at its start. The weak trapezoidal rule (Anderson and Mattingly, 2011) makes up
                # for that over a pair of jumps, which leaves an error of second order.
                first, second = deltas[index + 1], deltas[index]
                weight = ((first + second) ** 2 / (2 * first)).where(first > 0, second)
                jump = (second * before + weight * (prediction - before)).clamp(min=0)
            # torch.poisson fails on a NaN rate. Replace it, and let `0 * prediction` carry the NaN on for the caller to
            # report.
            z = z + torch.poisson(jump.nan_to_num(0).clamp(max=_GREATEST_RATE)) + 0 * prediction
            yield prediction, z / lbd

    def _input(self, z: Tensor, rate: Tensor) -> Tensor:
        settings = self.settings
        return _clamped(z / rate, settings.input_min, settings.input_max) if settings.z_rescale else z

    def _to_data(self, output: Tensor, z: Tensor, rate: Tensor) -> Tensor:
        match self.settings.pred_type:
            case "eps":
                output = z / rate - output / rate.sqrt()
            case "eps_anscombe":
                output = (((z + 3 / 8).sqrt() - output / 2) ** 2 - 3 / 8) / rate
            case "eps_freeman_tukey":
                output = ((z + 1).sqrt() + z.sqrt() - output) ** 2 / (4 * rate)
            case "ratio":
                # The plain guess is the data's mean before any count, and soon the count over its rate, whose relative
                # error is 1 / sqrt(z + 1). So the output is of order 1, and large counts do not drift with its errors.
                plain = (z + 1) / (rate + 1 / (self.schedule.solved.signal_stat * (z + 1).square()))
                output = plain * (output / (z + 1).sqrt()).clamp(max=_GREATEST_LOG_RATIO).exp()
        return output.clamp(min=0)


class Gaussian(Process):
    def losses(self, network: Network, x: Tensor, t: Tensor) -> Tensor:
        kept = self.schedule.curve(t, torch).sigmoid() if t.is_floating_point() else self.alphas[t + 1] ** 2
        alpha, sigma = _per_sample(kept.sqrt(), x), _per_sample((1 - kept).sqrt(), x)
        noise = torch.randn_like(x)
        z = alpha * x + sigma * noise
        output = network(self._self_conditioned(network, z, t, lambda out: self._to_data(out, z, alpha, sigma)), t)
        target = noise if self.settings.pred_type == "eps" else x
        return _GAUSSIAN_LOSSES[self.settings.loss](output, target, reduction="none").flatten(1).mean(1)

    def tables(self) -> dict[str, Tensor]:
        """Return each step's coefficients of the forward process and of the posterior q(z_before | z, x)."""
        before, alpha = self.alphas[:-1], self.alphas[1:]
        beta, variance = (1 - (alpha / before) ** 2).clamp(min=0), 1 - alpha**2
        return {
            "alpha": alpha,
            "sigma": variance.sqrt(),
            "coef_z": alpha / before * (1 - before**2) / variance,
            "coef_x": beta * before / variance,
            "var_small": beta * (1 - before**2) / variance,
            "var_large": beta,
        }

    def chain(self, network: Network, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        tables = {name: table.float() for name, table in self.tables().items()}
        spread = tables[self.settings.var_type.replace("fixed", "var")].sqrt()
        z = torch.randn(shape, device=self.alphas.device)
        guess = prediction = torch.zeros_like(z)
        for index, t in self._steps():
            guess = prediction.lerp(guess, self.settings.momentum)
            output = network(self._joined(z, guess), t)
            prediction = self._clipped(self._to_data(output, z, tables["alpha"][index], tables["sigma"][index]))
            z = tables["coef_z"][index] * z + tables["coef_x"][index] * prediction
            z = z + spread[index] * torch.randn_like(z) if index else z
            yield prediction, z

    def _to_data(self, output: Tensor, z: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        return (z - sigma * output) / alpha if self.settings.pred_type == "eps" else output


def _per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.float().view(-1, *[1] * (like.ndim - 1))


def _clamped(values: Tensor, low: float | None, high: float | None) -> Tensor:
    return values if low is None and high is None else values.clamp(low, high)
