"""What to compose, and how to draw it."""

from dataclasses import dataclass

from genk8s_trainers.config import SampleConfig, setting
from genk8s_trainers.errors import UserError

USUAL_LEVELS = 100


@dataclass
class EbmSampleConfig(SampleConfig):
    input: str | None = setting(None, "For an upsampler, an image, folder or archive; null shrinks the run's data.")
    labels: list[str] = setting(
        [], "The labels to compose: names, or numbers with spaces between. `2/red` is a label of the second run."
    )
    operation: str = setting(
        "product",
        "All of the terms, any of them, or all but the last and not the last.",
        choices=("product", "mixture", "negation"),
    )
    guidance: float = setting(4.0, "Weight of each label against the branch without one; 1 is none.", minimum=0)
    negation_weight: float = setting(0.3, "A negation's energy is (1 + this) E(a) - this E(b).", minimum=0)
    shares: list[float] = setting([], "In a mixture, each term's share of the samples; empty is equal.", minimum=0)
    mixture_sharpness: float | None = setting(
        None, "Mix by the original's -logsumexp(-this E) instead, which cannot set the shares.", minimum=1e-3
    )
    sampler: str = setting(
        "auto",
        "`auto` is `reverse` for one term or a mixture; otherwise it is `hmc`, or `uhmc` if a run has no energy.",
        choices=("auto", "reverse", "ula", "mala", "uhmc", "hmc"),
    )
    respacing: str | None = setting(
        None, "Levels to visit: a number, one for each section as in 10,15,20, or ddimN. Null is up to 100."
    )
    variance: str | None = setting(
        None,
        "Of a reverse step; null is the learned one, or else `fixed_large`.",
        choices=("fixed_large", "fixed_small"),
    )
    ddim_eta: float | None = setting(None, "Take DDIM steps with this much noise instead.", minimum=0, maximum=1)
    clip: bool = setting(True, "Keep a reverse step's guess of the clean image within the range of pixels.")
    mcmc_share: float = setting(
        0.49, "Share of the levels, from the noisiest, at which MCMC follows the reverse step.", minimum=0, maximum=1
    )
    mcmc_only: bool = setting(False, "Take no reverse steps, and run MCMC at every level.")
    moves: int | None = setting(
        None, "MCMC moves at a level; null is 20 for ULA and MALA on images, or 10.", minimum=1, maximum=10_000
    )
    step_size: float | None = setting(
        None,
        "Null is 0.035 for ULA and MALA and 0.1 for HMC; without `scale_by_beta`, 0.001 and 0.03.",
        minimum=1e-12,
    )
    scale_by_beta: bool = setting(True, "Multiply `step_size` and `mass_sqrt` by the level's beta.")
    leapfrog: int = setting(3, "Leapfrog steps in a move of HMC.", minimum=1, maximum=10_000)
    damping: float = setting(0.7, "How much of its momentum HMC keeps between moves.", minimum=0, maximum=0.999)
    mass_sqrt: float = setting(1.0, "The root of HMC's mass.", minimum=1e-12)
    target_acceptance: float | None = setting(
        None, "Tune the step size of MALA or HMC toward this rate, such as 0.6.", minimum=0.01, maximum=0.99
    )
    plot_points: int = setting(
        1000, "Points in each panel of the plot of a 2D composition; 0 is no plot.", minimum=0, maximum=1_000_000
    )

    def chosen_respacing(self, levels: int) -> str:
        return str(min(levels, USUAL_LEVELS)) if self.respacing is None else self.respacing

    @property
    def mixes_by_shares(self) -> bool:
        return self.operation == "mixture" and not self.mixture_sharpness

    def check(self) -> None:
        if self.shares and not self.mixes_by_shares:
            raise UserError(
                "sample.shares needs sample.operation=mixture and sample.mixture_sharpness=null. Set those."
            )
        if self.shares and not sum(self.shares):
            raise UserError("sample.shares are all 0. Raise one of them.")
        if self.target_acceptance and self.sampler not in ("auto", "mala", "hmc"):
            raise UserError(
                f"sample.sampler={self.sampler} rejects no move, so there is no rate to tune. "
                "Use mala or hmc, or leave out sample.target_acceptance."
            )
