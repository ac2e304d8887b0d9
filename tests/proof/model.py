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
    # (key, value) of every head there has been, oldest first.
    versions: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    revoked: set = field(default_factory=set)
    approved: set = field(default_factory=set)
    held: tuple | None = None
    public: set = field(default_factory=set)
    announced: list = field(default_factory=list)
    bodies: int = 0

    def run(self):
        relabelled = self.head is not None and self.declared == "restricted" != self.label
        if relabelled:
            self.label, self.public = "restricted", set()
            self.versions.append((self.head_key, self.head))
        revision = max(self.files)
        key = (revision, self.files[revision], self.code, self.config, self.invalidations)
        value, known = self.files[revision] + self.code + self.config, key in self.keys
        if not known and (self.held is None or self.held[0] != key):
            if self.frozen:
                return "frozen"
            self.bodies += 1
        if value in self.revoked:
            self.keys.add(key)
            self.held = None
            return "revoked"
        if value == 4:
            self.held = None
            return "rejected"
        if self._needs_approval(value):
            self.held = (key, value, self.declared)
            return "held"
        if (key, self.declared) == (self.head_key, self.label):
            self.held = None
            return "relabelled" if relabelled else "duplicate"
        if self.frozen:
            return "frozen"
        outcome = "unchanged" if value == self.head else "reused" if known else "published"
        outcome = "relabelled" if key == self.head_key else outcome
        self._move(key, value, self.declared)
        return outcome

    def approve(self):
        key, value, label = self.held
        self.approved.add((value, label))
        self._move(key, value, label)

    def rollback(self):
        self.revoked.add(self.head)
        self.public.discard(self.head)
        key, value = next(
            (each for each in reversed(self.versions) if each[1] not in self.revoked), (None, None)
        )
        unapproved = self.declared == "public" and self._needs_approval(value)
        self._move(key, value, "sensitive" if unapproved else self.declared)

    def _needs_approval(self, value):
        return value == 5 and (value, self.declared) not in self.approved

    def _move(self, key, value, label):
        if value != self.head:
            self.announced.append(value)
        self.head, self.head_key, self.label, self.held = value, key, label, None
        self.public = self.public | {value} if label == "public" and value is not None else set()
        if key:
            self.keys.add(key)
            self.versions.append((key, value))
