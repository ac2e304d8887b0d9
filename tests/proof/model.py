"""What one slot should do, in plain Python. It shares no code with the package."""

from dataclasses import dataclass, field


@dataclass
class Model:
    """A value is `content + code + config`. A gate rejects 4, and holds 5 for approval."""

    files: dict = field(default_factory=dict)
    code: int = 0
    config: int = 0
    invalidations: int = 0
    declared: str = "public"
    frozen: bool = False

    head: int | None = None
    head_key: tuple | None = None
    label: str | None = None
    rolled_back: bool = False
    # (key, value, label) of every head there has been, oldest first.
    versions: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    revoked: set = field(default_factory=set)
    # The revoked values after which other data has been published.
    overtaken: set = field(default_factory=set)
    approved: set = field(default_factory=set)
    held: tuple | None = None
    public: set = field(default_factory=set)
    announced: list = field(default_factory=list)
    bodies: int = 0
    # How the last result was refused, until something has taken its place.
    refused: str | None = None

    @property
    def trouble(self):
        """Why the slot needs a person, if it does. A run that is merely due needs nobody."""
        key, value = self._wanted()
        return self.refused or ("rolled_back" if key in self.keys and self._taken_back(key, value) else None)

    def run(self):
        outcome = self._run()
        if outcome != "frozen":
            self.refused = outcome if outcome in ("held", "rejected") else None
        return outcome

    def _wanted(self):
        revision = max(self.files)
        key = (revision, self.files[revision], self.code, self.config, self.invalidations)
        return key, self.files[revision] + self.code + self.config

    def _taken_back(self, key, value):
        given = [(*each[:2], each[3]) for each, gave, _ in self.versions if gave == value]
        return value in self.revoked - self.overtaken and (*key[:2], key[3]) in given

    def _run(self):
        relabelled = self.head is not None and self.declared == "restricted" != self.label
        if relabelled:
            self._move(self.head_key, self.head, "restricted", keep_held=True)
        key, value = self._wanted()
        known = key in self.keys
        if not known and (self.held is None or self.held[0] != key):
            if self.frozen:
                return "frozen"
            self.bodies += 1
        if self._taken_back(key, value):
            self.keys.add(key)
            if self.head is None:
                self.held = None
                return "revoked"
            looser = self.rolled_back and self.declared == "public" != self.label
            return self._offer(self.head_key, self.head, looser=looser) or "revoked"
        if (key, self.declared) == (self.head_key, self.label):
            outcome = "relabelled" if relabelled else "duplicate"
        elif key == self.head_key:
            outcome = "relabelled"
        else:
            outcome = "unchanged" if value == self.head else "reused" if known else "published"
        return self._offer(key, value) or outcome

    def _offer(self, key, value, looser=False):
        """Make this the head under the declared label, or say why not."""
        if value == 4:
            self.held = None
            return "rejected"
        if looser or value in self.revoked or self._needs_approval(value):
            self.held = (key, value, self.declared)
            return "held"
        if (key, self.declared) == (self.head_key, self.label):
            self.held = None
        elif self.frozen:
            return "frozen"
        else:
            self._move(key, value, self.declared)
        return None

    def approve(self):
        key, value, label = self.held
        self.approved.add((value, label))
        if (key, label) != (self.head_key, self.label):
            self._move(key, value, label)
        self.held = self.refused = None

    def rollback(self):
        self.refused = None
        self.revoked.add(self.head)
        self.overtaken.discard(self.head)
        self.public.discard(self.head)
        good = (each for each in reversed(self.versions) if each[1] not in self.revoked)
        key, value, label = next(good, (None, None, "restricted"))
        if self.declared == "restricted":
            label = "restricted"
        elif label == "public" and self._needs_approval(value):
            label = "sensitive"
        overtaken = set(self.overtaken)
        self._move(key, value, label)
        self.rolled_back, self.overtaken = True, overtaken

    def _needs_approval(self, value):
        return value == 5 and (value, self.declared) not in self.approved

    def _move(self, key, value, label, keep_held=False):
        if value != self.head:
            self.announced.append(value)
            self.revoked.discard(value)
            self.overtaken |= self.revoked
        self.head, self.head_key, self.label, self.rolled_back = value, key, label, False
        self.held = self.held if keep_held else None
        self.public = self.public | {value} if label == "public" else set()
        if key:
            self.keys.add(key)
            self.versions.append((key, value, label))
