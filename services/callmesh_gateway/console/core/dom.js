// Describes elements, and brings the page into line with a description.
//
// Text only ever becomes text nodes, so nothing that a user wrote can be markup. An element is kept
// from one drawing to the next, with its focus, selection and scroll, unless its `key` changes.
// So give a key to whatever stands for one ticket, run or letter: its buttons then never pass to
// another.

const SVG_TAGS = new Set(["svg", "path", "rect", "g", "title"]);
const SPECIAL = new Set(["key", "value", "onmount", "ondraw"]);
const described = new WeakMap();

class Description {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

/**
 * `spec` is a tag with classes, as in "div.card.flush". The attributes may be left out.
 * `onmount` is called once the element is in the page, and `ondraw` after every drawing.
 */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const names = classes.filter(Boolean).join(" ");
  return new Description(tag, { ...attributes, class: names || null }, rest);
}

/** `onEvent` is called after each of the elements' own handlers. */
export function patch(parent, children, onEvent) {
  const hooks = [];
  patchChildren(parent, children, { hooks, onEvent });
  for (const hook of hooks) hook();
}

/** A child that is left out keeps its place, so that those after it keep their identity. */
function* named(children, path = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* named(child, `${path}${index}.`);
    else if (child instanceof Description)
      yield [`${path}${child.tag} ${child.attributes.key ?? index}`, child];
    else if (child || child === 0)
      yield [`${path}${index}`, typeof child === "object" ? JSON.stringify(child) : String(child)];
  }
}

function patchChildren(parent, children, drawing) {
  const wanted = new Map(named(children));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const name = described.get(node)?.name;
    if (wanted.has(name)) kept.set(name, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [name, child] of wanted) {
    const node = kept.get(name) ?? create(child);
    if (child instanceof Description) patchElement(node, child, drawing);
    else if (node.data !== child) node.data = child;
    described.set(node, { name, attributes: child.attributes });
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(child) {
  if (!(child instanceof Description)) return document.createTextNode(child);
  return SVG_TAGS.has(child.tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", child.tag)
    : document.createElement(child.tag);
}

function patchElement(element, { attributes, children }, drawing) {
  const before = described.get(element)?.attributes;
  const { value, onmount, ondraw } = attributes;
  for (const name of Object.keys({ ...before, ...attributes })) {
    const hasChanged = attributes[name] !== before?.[name];
    if (hasChanged && !SPECIAL.has(name)) setAttribute(element, name, attributes[name], drawing);
  }
  patchChildren(element, children, drawing);
  // Only when the description changes, or the cursor would jump while someone types.
  if (value !== before?.value && value != null && element.value !== value) element.value = value;
  if (onmount && !before) drawing.hooks.push(() => onmount(element));
  if (ondraw) drawing.hooks.push(() => ondraw(element));
}

function setAttribute(element, name, value, { onEvent }) {
  if (name.startsWith("on")) {
    element[name] = (event) => {
      value?.(event);
      onEvent();
    };
  } else if (name === "style") Object.assign(element.style, value);
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}
