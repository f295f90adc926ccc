"""Writes `tiny/` and `reference.json` with each family's own library, and none of tfdpsc.

    pip install torch torchvision transformers sentence-transformers timm sentencepiece
    python tests/pretrained/make_reference.py

`tiny/` holds models with random weights, saved as on the hub. `reference.json` holds the first
eight features of each of `samples.py`'s inputs, after each row is standardised, and the tokens of
its awkward texts.
"""

import io
import json
import shutil
import string
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import samples
import sentencepiece
import timm
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import SentenceTransformer, models
from sentencepiece import sentencepiece_model_pb2

HERE = Path(__file__).parent
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "My", "card", "cafe", "Café", "un"),
    *("##aff", "##able", "你", "ᄒ", "##ᅡ", "##ᆫ", "€", "##5", *".,:'!", *string.ascii_lowercase),
    *(f"##{letter}" for letter in string.ascii_lowercase),
]

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# A few of NFKC's rules, as all of them take 300 KB. One is the start of another, and one deletes.
RULES = {
    "…": "...",
    "ﬁ": "fi",
    "ｶ": "カ",
    "ﾄ": "ト",
    "ﾄﾞ": "ド",
    "e\u0301": "é",
    "\x01": "",
    "\ufffd": " ",
}


def save_tiny(name, model, preprocessor):
    for key, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and not key.endswith("bias")
        weight.normal_(float(is_scale), 0.4 if weight.ndim > 1 else 0.1)
    model.save_pretrained(HERE / "tiny" / name)
    preprocessor.save_pretrained(HERE / "tiny" / name)
    return str(HERE / "tiny" / name)


def save_tiny_models():
    shutil.rmtree(HERE / "tiny", ignore_errors=True)
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    text = {"vocab_size": len(PIECES), "max_position_embeddings": 48}
    bert = hf.BertModel(hf.BertConfig(intermediate_size=12, **SMALL, **text))
    folder = save_tiny("bert", bert, hf.BertTokenizer(vocabulary))
    modules = [models.Transformer(folder, max_seq_length=40), models.Pooling(8, "cls")]
    SentenceTransformer(modules=modules).save(folder, create_model_card=False)
    config = hf.DistilBertConfig(dim=8, n_layers=2, n_heads=2, hidden_dim=12, **text)
    cased = hf.DistilBertTokenizer(vocabulary, do_lower_case=False)
    save_tiny("distilbert", hf.DistilBertForSequenceClassification(config), cased)
    config = hf.ViTConfig(intermediate_size=12, image_size=16, patch_size=4, **SMALL)
    squeezing = hf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    save_tiny("vit", hf.ViTForImageClassification(config), squeezing)
    dinov2 = hf.Dinov2Model(hf.Dinov2Config(image_size=36, patch_size=4, **SMALL))
    cropping = hf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=28)
    save_tiny("dinov2", dinov2, cropping)
    save_unusual(hf.BertModel(bert.config), vocabulary)
    tokenizer = tiny_sentencepiece()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 50, "type_vocab_size": 1}
    config = hf.XLMRobertaConfig(intermediate_size=12, **SMALL, **sizes)
    save_tiny("xlm-roberta", hf.XLMRobertaForSequenceClassification(config), tokenizer)


def save_unusual(model, vocabulary):
    """A BERT with shards, vocab.txt alone, a prompt, and settings that are seldom changed."""
    tokenizer = hf.BertTokenizer(vocabulary, tokenize_chinese_chars=False, truncation_side="left")
    folder = Path(save_tiny("unusual", model, tokenizer))
    modules = [models.Transformer(str(folder), max_seq_length=40), models.Pooling(8, "mean")]
    prompt = {"prompts": {"query": "my card: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=modules, **prompt).save(str(folder), create_model_card=False)
    for file in ("tokenizer.json", "model.safetensors"):
        (folder / file).unlink()
    model.save_pretrained(folder, max_shard_size="6KB")
    (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in vocabulary))


def tiny_sentencepiece():
    trained = io.BytesIO()
    with tempfile.NamedTemporaryFile("w") as rules:
        for rule in RULES.items():
            print(*(" ".join(f"{ord(c):X}" for c in side) for side in rule), sep="\t", file=rules)
        rules.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*samples.SCRIPTS[:7], *samples.awkward_texts()]),
            model_writer=trained,
            normalization_rule_tsv=rules.name,
            character_coverage=0.98,
            vocab_size=150,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    model = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    pieces = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece.piece, piece.score) for piece in model.pieces[3:]]
    charsmap = model.normalizer_spec.precompiled_charsmap
    return hf.XLMRobertaTokenizer(
        [*pieces, ("<mask>", 0.0)], _spm_precompiled_charsmap=charsmap, model_max_length=48
    )


def source(name):
    return str(HERE / name) if name.startswith("tiny/") else name


def of_texts(name, texts=samples.TEXTS):
    return SentenceTransformer(source(name), device="cpu").encode(texts)


def of_pictures(name, side=None):
    model = hf.AutoModel.from_pretrained(source(name))
    processor = hf.AutoImageProcessor.from_pretrained(source(name), backend="pil")
    is_vit, sizes = model.config.model_type == "vit", {}
    if side:
        square = {"height": side, "width": side}
        cropped = {"size": {"shortest_edge": side * 8 // 7}, "crop_size": square}
        sizes = {"size": square} if is_vit else cropped
    pixels = processor([*map(Image.fromarray, samples.pictures())], return_tensors="pt", **sizes)
    options = {"interpolate_pos_encoding": True} if is_vit else {}
    return model(**pixels, **options).last_hidden_state[:, 0].numpy()


def of_timm(name):
    """The pictures' left squares, at their own size."""
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = (torch.tensor(samples.pictures()[:, :, :30]) / 255 - mean) / deviation
    return model(pixels.permute(0, 3, 1, 2)).numpy()


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    save_tiny_models()
    texts = ("tiny/bert", "tiny/distilbert", "tiny/unusual")
    found = {name: of_texts(name) for name in (*texts, "sentence-transformers/all-MiniLM-L6-v2")}
    multilingual = ("tiny/xlm-roberta", MULTILINGUAL)
    found |= {name: of_texts(name, samples.SCRIPTS) for name in multilingual}
    found["timm/resnet18.a1_in1k at 30"] = of_timm("timm/resnet18.a1_in1k")
    for name, side in (("tiny/vit", 24), ("tiny/dinov2", 56), ("facebook/dinov2-small", 112)):
        found |= {name: of_pictures(name), f"{name} at {side}": of_pictures(name, side)}
    libraries = ("torch", "transformers", "sentence-transformers", "timm", "pillow")
    entries = {"made with": {name: metadata.version(name) for name in libraries}}
    for name, x in found.items():
        standardised = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        entries[name] = np.round(standardised[:, :8].astype(float), 4).tolist()
    for name in (*texts, *multilingual):
        tokenizer = SentenceTransformer(source(name), device="cpu").tokenizer
        scripts = samples.SCRIPTS if name in multilingual else []
        encoded = tokenizer([*samples.awkward_texts(), *scripts], truncation=True).input_ids
        entries[f"tokens of {name}"] = [ids[1:-1] for ids in encoded]
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (HERE / "reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
