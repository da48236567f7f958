"""Which split a cell of a table names."""

import re
import unicodedata

from visgraft.data.splits import SPELLINGS, split_name

# Also in Spanish, Portuguese, French, Italian, German, Russian, Chinese, Japanese and Korean.
_MORE = {
    "train": "trn entrenamiento treino treinamento entrainement addestramento обучение 训练 訓練 学習 학습",
    "val": "eval evaluation validacion validacao validazione validierung валидация 验证 検証 검증",
    "test": "tst holdout prueba pruebas teste тест 测试 テスト 테스트",
}
_CELL = re.compile(r"(?:public|private)?(.*?)(?:set|data|split|images?|20[0-9]{2}|集)?")
_OPTION = re.compile(r"(.+?):([^,]*=\s*\w+(?:\s*,[^,]*=\s*\w+)*)\s*")
_LONGEST = 30


def cell_split(text: str) -> str | None:
    """As `split_name`, and also for "PublicTest", "train_set", "val2017" or "prueba"."""
    parts = _CELL.fullmatch(_bare(text)) if len(text) < _LONGEST else None
    return _WORDS.get(parts[1]) if parts else None


def split_option(option: str | None) -> tuple[str | None, dict[str, str]]:
    """The column and what its cells mean, from "name" or "name:0=train,1=val". The cell * stands for all others."""
    if option is None or not (parts := _OPTION.fullmatch(option)):
        return option, {}
    pairs = [pair.rpartition("=") for pair in parts[2].split(",")]
    meanings = {cell.strip().casefold(): split_name(split) for cell, _, split in pairs}
    return (option, {}) if None in meanings.values() else (parts[1], {cell: str(meanings[cell]) for cell in meanings})


def _bare(text: str) -> str:
    """Without case, accents or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", text.casefold()))


_WORDS = {**SPELLINGS, **{_bare(word): split for split, words in _MORE.items() for word in words.split()}}
