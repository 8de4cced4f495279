"""What a model's files say about generating."""

from pathlib import Path
from typing import Any

from odeformer.pretrained.options import Options, is_there, read_json
from odeformer.tasks.text.tokens.conventions import Conventions

FILE = "generation_config.json"
_IF_SAMPLING = {
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_p"), (0,)),
    "top_h": (None,),
    "typical_p": (1,),
}
OPTIONS = Options(
    applied="bos_token_id do_sample eos_token_id repetition_penalty temperature top_k top_p",
    harmless=(
        "_* transformers_version pad_token_id decoder_start_token_id output_* return_dict_* "
        # For speed.
        "*assistant* *cache* *compile* *lookbehind continuous_batching_config low_memory use_mtp "
        "max_matching_ngram_size prefill_chunk_size prompt_lookup_num_tokens speculation_type "
        # For a search in beams, which is refused.
        "diversity_penalty early_stopping length_penalty num_beam_groups renormalize_logits "
        # The caller's to choose.
        "max_length max_new_tokens max_time num_return_sequences remove_invalid_values"
    ),
    only={
        **_IF_SAMPLING,
        **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "token_healing"), (0,)),
        **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beams"), (1,)),
        **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "suppress_tokens"), ([],)),
        **dict.fromkeys(("constraints", "force_words_ids", "sequence_bias", "stop_strings"), ([],)),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers"), (None,)),
        **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), (None,)),
    },
)


def read(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """As fields of `Conventions`. An older model keeps these options in its `config`."""
    from transformers import GenerationConfig

    own_file = is_there(folder / FILE)
    found = read_json(folder / FILE) if own_file else config
    used = GenerationConfig().to_dict().keys() - (() if found.get("do_sample") else _IF_SAMPLING)
    options = {name: value for name, value in found.items() if name in used and value is not None}
    OPTIONS.check(options, FILE if own_file else "config.json")
    ends = options.get("eos_token_id", [])
    return {
        "start_id": options.get("bos_token_id"),
        "stop_ids": [ends] if isinstance(ends, int) else ends,
        "sampling": _sampling(options),
    }


def _sampling(options: dict[str, Any]) -> dict[str, Any]:
    """The model's own arguments for `Sampling`, with the defaults of transformers."""
    sampling: dict[str, Any] = {}
    if "do_sample" in options:
        sampling["temperature"] = options.get("temperature", 1.0) if options["do_sample"] else 0.0
    if options.get("do_sample"):
        sampling |= {"top_k": options.get("top_k", 50) or None, "top_p": options.get("top_p")}
    if options.get("repetition_penalty", 1) != 1:
        sampling["repetition_penalty"] = options["repetition_penalty"]
    return sampling


def as_options(conventions: Conventions) -> dict[str, Any]:
    """The inverse of `read`."""
    sampling = conventions.sampling
    options = {name: value for name, value in sampling.items() if value}
    options |= {"bos_token_id": conventions.start_id, "eos_token_id": conventions.stop_ids or None}
    if "temperature" in sampling:
        options["do_sample"] = sampling["temperature"] > 0
    if "top_k" in sampling:
        options["top_k"] = sampling["top_k"] or 0
    return options
