// DOM helpers. Strings always become text nodes, so they need no HTML escaping.

function initElement(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(node, children);
}

/** Replaces a node's children. Arrays are flattened; false, null and "" are omitted. */
export function setChildren(node, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

export const h = (tag, attributes = {}, ...children) =>
  initElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  initElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Like `setChildren`, but preserves focus, selection and open details. Does not update listeners. */
export function patchContent(node, ...children) {
  patchChildren(node, h("div", {}, children));
}

function patchChildren(node, target) {
  const oldChildren = [...node.childNodes];
  const children = [...target.childNodes];
  children.forEach((child, i) => (oldChildren[i] ? patchNode(oldChildren[i], child) : node.append(child)));
  for (const child of oldChildren.slice(children.length)) child.remove();
}

function patchNode(node, target) {
  if (node.isEqualNode(target)) return;
  if (node.nodeName !== target.nodeName || node instanceof Text) return node.replaceWith(target);
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !target.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of target.attributes) node.setAttribute(name, value);
  patchChildren(node, target);
}
