"""Training data: preparing a user's files as shards, and reading samples from them in any order."""

from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.data.opening import open_data
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item, Preparer, Record
from genk8s_trainers.data.reader import PreparedData, Records
from genk8s_trainers.data.sources import Source

__all__ = [
    "HELD_OUT",
    "TRAIN",
    "BrokenItem",
    "Item",
    "PreparedData",
    "Preparer",
    "Record",
    "Records",
    "Source",
    "SourceFile",
    "open_data",
]
