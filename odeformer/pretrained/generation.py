"""What a model's files say about generating."""

import re
from typing import Any

from odeformer.errors import UsageError

FILE = "generation_config.json"
_READ = "bos_token_id do_sample eos_token_id repetition_penalty temperature top_k top_p"
_IF_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": None, "typical_p": 1}
_NEUTRAL = {  # options that we do not reproduce, with the value at which they do nothing
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "suppress_tokens"), ()),
    **dict.fromkeys(("constraints", "force_words_ids", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    **dict.fromkeys(("dola_layers", "exponential_decay_length_penalty")),
}
_HARMLESS = re.compile(  # for speed, for beams, or limits that are the caller's to set
    r"_.*|.*(assistant|compile|lookbehind).*|(cache_.*|use_cache)|(pad|decoder_start)_token_id"
    r"|max_(length|new_tokens|time|cache_len|matching_ngram_size)|return_dict_in_generate"
    r"|output_(attentions|hidden_states|logits|scores)"
    r"|diversity_penalty|early_stopping|length_penalty|low_memory|num_beam_groups"
    r"|num_return_sequences|prefill_chunk_size|prompt_lookup_num_tokens|remove_invalid_values"
    r"|renormalize_logits|transformers_version"
)


def is_option(name: str) -> bool:
    """Older models keep these in `config.json`."""
    known = name in (*_READ.split(), *_IF_SAMPLING, *_NEUTRAL)
    return known or bool(_HARMLESS.fullmatch(name))


def stop_ids(options: dict[str, Any]) -> list[int]:
    ends = options.get("eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or ())


def sampling(options: dict[str, Any]) -> dict[str, Any]:
    """The model's own arguments for `Sampling`."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, neutral in (_NEUTRAL | (_IF_SAMPLING if given.get("do_sample") else {})).items():
        if given.get(name, neutral) not in (neutral, []):
            raise UsageError(
                f"The model generates with {name}={given[name]}, which is not supported. To do "
                f"without it, remove it from the {FILE} or config.json of a copy."
            )
    found: dict[str, Any] = {"temperature": 0.0} if "do_sample" in given else {}
    if given.get("do_sample"):
        usual = {"temperature": 1.0, "top_k": 50, "top_p": None}  # in transformers
        found = {name: given.get(name, value) for name, value in usual.items()}
        found["top_k"] = found["top_k"] or None
    if (penalty := given.get("repetition_penalty", 1)) != 1:
        found["repetition_penalty"] = penalty
    return found


def as_options(sampling: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `sampling`."""
    options = {name: value for name, value in sampling.items() if value is not None}
    if sampling.get("temperature"):
        return options | {"do_sample": True, "top_k": sampling["top_k"] or 0}
    return options if options.pop("temperature", None) is None else options | {"do_sample": False}
