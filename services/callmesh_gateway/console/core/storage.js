// What must outlast a reload. It is kept for this tab only, since it holds customers' text.

/** A Map of at most `limit` entries, which drops those that were set longest ago. */
export class Stored extends Map {
  constructor(name, limit) {
    super();
    Object.assign(this, { name, limit });
    for (const entry of JSON.parse(sessionStorage.getItem(name)) ?? []) super.set(...entry);
  }

  set(key, value) {
    super.delete(key);
    super.set(key, value);
    if (this.size > this.limit) super.delete(this.keys().next().value);
    return this.save();
  }

  delete(key) {
    return super.delete(key) && Boolean(this.save());
  }

  save() {
    try {
      sessionStorage.setItem(this.name, JSON.stringify([...this]));
    } catch {
      // The browser's store is full. The entries still last until the page is reloaded.
    }
    return this;
  }
}
