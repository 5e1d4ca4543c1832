"""The timesteps and the loss of kohya's sd-scripts and of musubi-tuner."""

from lit_dreambooth.convert import kinds, shared
from lit_dreambooth.convert.draft import Draft, ForeignOptions, number, switch, unless_zero, whole
from lit_dreambooth.convert.kinds import Kind

_OWN_SHIFTS = {
    kinds.FLUX: "flux_shift",
    kinds.FLUX2: "flux2_shift",
    kinds.QWEN_IMAGE: "qwen_shift",
    kinds.KREA2: "krea2_shift",
}
"""Each shifts by the image's size, as that kind's sampler does."""
_SMALLEST_THRESHOLD = 1e-6


def _by_scheme(given: ForeignOptions, draft: Draft, shift: float, from_noisy_end: bool) -> None:
    scheme = given.get("weighting_scheme")
    source = given.source("timestep_sampling", "weighting_scheme", "discrete_flow_shift", "training_shift")
    if scheme == "logit_normal":
        mean = given.get("logit_mean", number)
        shared.timesteps(draft, source, shift, -mean if from_noisy_end else mean, given.get("logit_std", number))
    else:
        shared.timesteps(draft, source, shift)
    if scheme not in ("logit_normal", "uniform", "none"):
        given.refuse("weighting_scheme", "timesteps are uniform or logit-normal, and weigh the same")


def _flow(given: ForeignOptions, draft: Draft, kind: Kind, is_musubi: bool) -> None:
    sampling = given.get("timestep_sampling")
    source = given.source("timestep_sampling", "discrete_flow_shift", "sigmoid_scale")
    if sampling == "sigma":
        _by_scheme(given, draft, given.get("discrete_flow_shift", number), from_noisy_end=True)
    elif sampling == "uniform":
        shared.timesteps(draft, source, 1.0)
    else:
        shift = {"sigmoid": 1.0, "shift": given.get("discrete_flow_shift", number)}.get(sampling)
        shared.timesteps(draft, source, shift, deviation=given.get("sigmoid_scale", number))
        if shift is None and sampling != _OWN_SHIFTS.get(kind):
            given.refuse("timestep_sampling", "they are logit-normal here, shifted as the base's sampler shifts them")
    if is_musubi and sampling != "sigma" and given.get("weighting_scheme") in ("sigma_sqrt", "cosmap"):
        given.refuse("weighting_scheme", "all timesteps weigh the same")
    if not is_musubi and given.get("model_prediction_type") != "raw":
        given.refuse("model_prediction_type", "the velocity is trained, as under raw, which kohya advises for FLUX")
    given.copy("data.stratify_timesteps", "num_timestep_buckets", lambda count: whole(count) > 1)


def _distance(given: ForeignOptions, draft: Draft) -> None:
    kind = given.get("loss_type")
    scale = given.get("huber_scale", number)
    if kind == "l1":
        draft.set("model.loss", "smooth_l1", "loss_type l1, which is this with no threshold, at half the size")
        draft.set("model.huber_schedule", "constant", "loss_type")
        draft.set("model.huber_c", _SMALLEST_THRESHOLD, "loss_type")
    elif kind != "l2":
        given.copy("model.loss", "loss_type")
        schedule = given.copy("model.huber_schedule", "huber_schedule")
        given.copy("model.huber_c", "huber_c", lambda c: number(c) * (scale if schedule == "constant" else 1))
        if schedule == "exponential" and scale != 1:
            given.refuse("huber_scale", "the exponential threshold starts at 1")
    given.ignore("huber_*")


def convert(given: ForeignOptions, draft: Draft, kind: Kind, is_musubi: bool) -> None:
    _distance(given, draft)
    if kind is kinds.SD3:
        _by_scheme(given, draft, given.get("training_shift", number), from_noisy_end=False)
        draft.set("model.flow_target", "image", "kohya trains SD 3 on the error of the image")
    elif kind.is_flow:
        _flow(given, draft, kind, is_musubi)
    else:
        given.copy("model.noise_offset", "noise_offset", number)
        given.copy("model.min_snr_gamma", "min_snr_gamma", unless_zero(number))
        if given.get("v_parameterization", switch):
            draft.set("model.prediction_type", "v_prediction", "v_parameterization")
        elif given.get("v2", switch):  # A single file of SD 2 does not say what it predicts.
            draft.set("model.prediction_type", "epsilon", "v2, with no v_parameterization")
    if kind is kinds.FLUX and not is_musubi:  # musubi-tuner tells the model 1, as we do.
        given.copy("model.guidance", "guidance_scale", number)
    given.ignore("logit_* mode_scale weighting_scheme discrete_flow_shift guidance_scale sigmoid_scale")
    if kind.is_flow:  # kohya takes these, and its flow-matching losses do not use them.
        given.ignore("noise_offset* min_snr_gamma multires_* adaptive_noise_scale debiased_* v_pred* zero_terminal_snr")
    given.ignore("multires_noise_discount")
    if given.get("multires_noise_iterations", number) and not kind.is_flow:
        given.refuse("multires_noise_iterations", "that noise is not implemented")
    if not draft.get("model.noise_offset"):
        given.ignore("noise_offset_random_strength adaptive_noise_scale")
