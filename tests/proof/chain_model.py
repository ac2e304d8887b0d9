"""What may be public in the chain sites, tidy, layer, in plain Python. It shares no code with the package.

A version is named by the sites that it shows: `(content, resolution)`, with None for exact points.
"""

from dataclasses import dataclass, field

# The exact points of this content lie in the protected area.
INSIDE = (3, None)


def coarse_enough(resolution, wanted):
    return wanted is None or (resolution is not None and resolution <= wanted)


@dataclass
class Dataset:
    head: tuple | None = None
    guarded: bool = False
    # The versions that were ever built from guarded data.
    tainted: set = field(default_factory=set)
    seen: set = field(default_factory=set)
    approved: set = field(default_factory=set)
    # The versions that someone has approved for any cause.
    answered: set = field(default_factory=set)
    copies: set = field(default_factory=set)

    def move(self, head, *, guarded, public):
        self.head, self.guarded = head, guarded
        self.seen.add(head)
        self.tainted |= {head} if guarded else set()
        self.copies = self.copies | {head} if public else set()

    def hide(self, versions):
        """With its head, a dataset loses its earlier copies too."""
        self.copies = set() if self.head in versions else self.copies - versions


@dataclass
class Chain:
    """It is told the declarations, and which head each step left. It works out the public side."""

    label: str = "public"
    mask: int | None = None
    area: bool = False
    name: str = "layer"
    down: bool = False
    earlier: set = field(default_factory=set)
    # The versions of `sites` that there were at a lift, and those of them that were not its head.
    came_down: set = field(default_factory=set)
    left_down: set = field(default_factory=set)
    datasets: dict = field(
        default_factory=lambda: {each: Dataset() for each in ("sites", "tidy", "layer", "map")}
    )

    @property
    def layers(self):
        return [self.datasets["layer"], self.datasets["map"]]

    def public(self):
        return {(name, each) for name in ("sites", self.name) for each in self.datasets[name].copies}

    def declare(self, label, mask, area):
        sites, new_area = self.datasets["sites"], area and not self.area
        self.label, self.mask, self.area = label, mask, area
        protected = {each for each in sites.seen if label != "public" or not coarse_enough(each[1], mask)}
        self._guard(protected)
        for each in self.datasets.values() if new_area else ():
            # Only the versions of `sites` have a mask of their own.
            each.hide({one for one in each.seen if each is not sites or one[1] is None})

    def _guard(self, versions):
        for each in self.datasets.values():
            each.tainted |= versions & each.seen
            each.guarded |= each.head in versions
            each.hide(versions - each.approved)

    def ran(self, name, head, *, held=False):
        """A step or an approval ended well, and left this head."""
        own, tidy = self.datasets[name], self.datasets["tidy"]
        if name == "sites":
            own.copies = {each for each in own.copies if each[1] == head[1]}
            guarded = self.label != "public"
        elif name == "tidy":
            guarded = self.datasets["sites"].guarded
        else:
            guarded = tidy.guarded or (head != tidy.head and head in own.tainted)
        allowed = not guarded or head in own.approved
        unasked = head in self.left_down and head not in own.answered | self.datasets["sites"].answered
        taken = self.down or head in self.earlier or unasked or held
        own.move(head, guarded=guarded, public=name != "tidy" and allowed and not taken)

    def rolled_back(self, head, *, held):
        """A version that was once taken down may be `held`, and one that a lift left down must be."""
        own = self.datasets[self.name]
        own.copies.discard(own.head)
        if head is None:
            own.head, own.copies = None, set()
        else:
            self.ran(self.name, head, held=held and bool(self.came_down))

    def revoke(self):
        own = self.datasets[self.name]
        own.tainted |= own.answered
        own.hide(own.answered)
        own.approved, own.answered = set(), set()

    def lift(self):
        sites = self.datasets["sites"]
        self.down = False
        self.came_down |= sites.seen
        self.left_down |= sites.seen - {sites.head}

    def take_down(self, earlier):
        sites = self.datasets["sites"]
        taken = sites.seen - {sites.head} if earlier else sites.seen
        self.earlier |= taken if earlier else set()
        self.down |= not earlier
        for each in self.datasets.values():
            each.hide(taken)
