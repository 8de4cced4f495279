"""Tiny random models of each family, as transformers saves them."""

import functools

import tokenizers
import torch
import transformers
from helpers import shaken
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

TEXT = "the quick brown fox jumps over the lazy dog\n"


def write_gpt2(folder, **options):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT] * 9, 280, special_tokens=["<|endoftext|>"])
    folder.mkdir(parents=True)
    trained.save_model(str(folder))
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 4, "n_positions": 128}
    sizes |= {"vocab_size": trained.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | options))
    shaken(model, 0.3).eval().save_pretrained(folder)
    return model


def write_vit(folder, processing=None, **options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4}
    sizes |= {"intermediate_size": 24, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(**sizes | options, id2label={0: "down", 1: "across"})
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(config)
    shaken(model, 0.3).eval().save_pretrained(folder)
    size = {"height": 16, "width": 16}
    transformers.ViTImageProcessor(**{"size": size} | (processing or {})).save_pretrained(folder)
    return model


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}"
    "{{ raise_exception('no tools') }}{% endif %}{{ m.role }} {% generation %}{{ m.content }}"
    "{% endgeneration %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}fox{% endif %}"
)
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
SPECIAL |= {"mask_token": "<mask>"}


@functools.cache
def tokenizer_of(kind):
    """Each has the ids 0 to 4 for SPECIAL."""
    pieces, frame = list(SPECIAL.values()), "<s> $A"
    letters = sorted(set(TEXT) - set(" \n"))
    if kind == "fallback":  # as Llama 2's and Mistral's
        pieces += [f"<0x{n:02X}>" for n in range(256)] + ["▁", *letters, "▁t", "he"]
        model = models.BPE(_numbered(pieces), [("▁", "t"), ("h", "e")], byte_fallback=True)
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    elif kind == "bytes":
        pieces, frame = pieces + sorted(pre_tokenizers.ByteLevel.alphabet()), "$A"
        inner = tokenizers.Tokenizer(models.BPE(_numbered(pieces), []))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        pieces += sorted(set(TEXT.split()))
        if kind == "words":
            inner = tokenizers.Tokenizer(models.WordLevel(_numbered(pieces), "<unk>"))
        else:
            pieces += letters + [f"##{letter}" for letter in letters]
            inner = tokenizers.Tokenizer(models.WordPiece(_numbered(pieces), unk_token="<unk>"))
            inner.normalizer, inner.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
            frame = "<s> $A </s>"
        inner.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<s>", 0), ("</s>", 2)]
    inner.post_processor = processors.TemplateProcessing(frame, special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, **SPECIAL
    )


def _numbered(pieces):
    return {piece: n for n, piece in enumerate(pieces)}


def write(folder, architecture, reading=None, **options):
    """`reading` is a kind of tokenizer, or the options of an image processor."""
    kind = getattr(transformers, architecture)
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
    if architecture.startswith(("ViT", "Dinov2")):
        sizes |= {"image_size": 16, "patch_size": 4}
        crop = {"size": {"shortest_edge": 19}, "crop_size": {"height": 16, "width": 16}}
        reader = transformers.BitImageProcessor(**crop | (reading or {}))
    else:
        encoder = "bert" in architecture.lower()
        reader = tokenizer_of(reading or ("pieces" if encoder else "bytes"))
        sizes |= {"vocab_size": len(reader), "max_position_embeddings": 64}
        sizes |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    usual = kind.config_class().to_dict()
    more = {"intermediate_size": 24, "hidden_dim": 24, "num_key_value_heads": 2}
    sizes |= {name: size for name, size in more.items() if name in usual}
    torch.manual_seed(0)
    model = shaken(kind(kind.config_class(**sizes | options)), 0.3).eval()
    model.save_pretrained(folder)
    reader.save_pretrained(folder)
    return model
