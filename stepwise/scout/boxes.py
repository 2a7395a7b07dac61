"""Dicts that stand for what closure cells, classes and slots hold, so that the heap can treat those alike."""

from __future__ import annotations

from types import CellType, MemberDescriptorType
from typing import Any
from weakref import WeakValueDictionary

from stepwise.scout.kinds import by_class
from stepwise.scout.values import MISSING


class Box(dict[str, Any]):
    """The attributes of `owner`. It has one box while anything refers to that, since cached evaluations do."""

    __slots__ = ("__weakref__", "owner")
    owner: Any


_boxes: WeakValueDictionary[int, Box] = WeakValueDictionary()


def box_of(owner: Any) -> Box:
    if (box := _boxes.get(id(owner))) is None:
        box = Box()
        box.owner = owner
        box = _boxes.setdefault(id(owner), box)
    return box


def refreshed(box: Box) -> Box:
    """The box, holding what its owner really holds now."""
    owner = box.owner
    if type(owner) is CellType:
        try:
            box["cell_contents"] = owner.cell_contents
        except ValueError:
            box["cell_contents"] = MISSING
    elif issubclass(type(owner), type):
        box.update(owner.__dict__)
    else:
        for name, slot in _slots_of(type(owner)):
            try:  # noqa: SIM105  # `suppress` would take longer than all the rest
                box[name] = slot.__get__(owner)
            except AttributeError:
                pass
    return box


@by_class
def _slots_of(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    members = (member for base in cls.__mro__ if "__slots__" in base.__dict__ for member in base.__dict__.items())
    return [(name, slot) for name, slot in members if type(slot) is MemberDescriptorType]
