"""Scalar replacement for the accesses to global arrays, which a kernel updates in place.

This adds the operations below. A version is a token: a scalar with no value that stands for an
array's contents, and so orders the accesses to it. `detail` is as for a `load`.

    blank      the first version
    fetch      an element, from a version and an offset
    claim      the same version, once no lane still reads or writes it
    put        the next version, from a version, an offset, a value and a mask
"""

import numpy as np

from pallas_ops._compiler.row_ir.ir import Node
from pallas_ops._compiler.row_ir.maps import BOOL, INT32

from .lanes import Codes, Lanes, filled, owners_of, uniform
from .scalarise import Scalariser


class InPlaceScalariser[Kind: Lanes](Scalariser[Kind]):
    def _value(self, node: Node) -> Codes:
        s = self.scalars
        if node.op == "blank":
            return uniform([s.add("blank", (), INT32, len(s.values), len(s.blocks) - 1)])
        if node.op == "put":
            return self._put(node)
        if node.op == "take" and node.args[0].home is not None:
            at = self._positions(node, self.codes[node.args[1]])
            found = [
                self._fetched(node, *where)
                for where in self._element_offsets(node, node.args[1], at)
            ]
            return self.lanes.held(found, at, node.shape)
        return super()._value(node)

    def _port_and_version(self, access: Node) -> tuple[int, int]:
        array = access.args[0]
        assert array.home is not None
        return len(self.program.consts) + array.home, owners_of(self.codes[array]).item()

    def _element_offsets(self, access: Node, index: Node, at: np.ndarray) -> list[tuple[int, int]]:
        """For each scalar of an access, its offset as a constant and a per-lane scalar."""
        s, (base, offsets), (port, _) = self.scalars, access.detail, self._port_and_version(access)
        places = []
        for i, positions in zip(self.lanes.fetch(self.codes[index], at), at, strict=True):
            if self.lanes.count > 1:  # A padding lane may hold any index.
                i = s.map("min", s.map("max", i, s.constant(0)), s.constant(offsets[-1]))
            offset, own = self._offsets(port, base.ravel()[filled(positions, positions >= 0)])
            places.append((offset, s.map("add", own, self._unravelled(port, i))))
        return places

    def _fetched(self, access: Node, offset: int, where: int) -> int:
        port, version = self._port_and_version(access)
        return self.scalars.add("fetch", (version, where), access.dtype, (port, offset))

    def _put(self, node: Node) -> Codes:
        s, lanes, (_, updates, index, mask) = self.scalars, self.lanes, node.args
        at, (port, version) = self._stored_positions(updates), self._port_and_version(node)
        values, masks = (lanes.fetch(self.codes[each], at) for each in (updates, mask))
        stores = []
        for (offset, where), value, inside, positions in zip(
            self._element_offsets(node, index, at), values, masks, at, strict=True
        ):
            is_live = positions >= 0 if len(positions) > 1 else np.arange(lanes.count) == 0
            value, flag = self._changes(value, inside, self._fetched(node, offset, where))
            stores.append((offset, where, value, s.map("and", flag, lanes.per_lane(is_live))))
        depth = len(s.blocks) - 1
        version = s.add("claim", (version,), INT32, (port, len(s.values)), depth)
        for offset, *args in stores:
            version = s.add("put", (version, *args), INT32, (port, offset))
        return uniform([version])

    def _changes(self, value: int, inside: int, old: int) -> tuple[int, int]:
        """Turns selects of the `old` element into a store mask. Returns the value and the mask.

        No lane then loads an element only to store it again.
        """
        s, mask = self.scalars, inside

        def is_old(number: int) -> bool:
            return number == old or s.values[number][:1] + s.values[number].args[:2] == (
                "select",
                inside,
                old,
            )

        while (select := s.values[value]).op == "select" and any(map(is_old, select.args[1:])):
            flag, value, other = select.args
            if is_old(value):
                flag, value = s.map("xor", flag, s.constant(True, BOOL)), other
            mask = s.map("and", mask, flag)
        return value, mask
