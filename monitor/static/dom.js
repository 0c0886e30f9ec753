// DOM construction and patching. Markup is never parsed, so a symbol name cannot inject HTML.

export const getElement = (id) => document.getElementById(id);

const flattenChildren = (children) => children.flat().filter((child) => child != null && child !== false);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, value);
  element.append(...flattenChildren(children));
  return element;
}

export const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const getNodeKey = (node, index) => `${node.nodeName} ${node.dataset?.key == null ? index : `key ${node.dataset.key}`}`;

function patchNode(node, target) {
  if (node.isEqualNode(target)) return node;
  if (node instanceof Text) return Object.assign(node, { data: target.data });
  for (const name of node.getAttributeNames()) if (!target.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of target.attributes)
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, ...target.childNodes);
  return node;
}

/**
 * Update the children of `parent` to match `children`, changing only the nodes that differ.
 *
 * This preserves keyboard focus, text selection and a click in progress, and screen readers announce only changes. A
 * child with a `data-key` keeps its element when it is reordered.
 */
export function patchChildren(parent, ...children) {
  const unusedNodes = new Map([...parent.childNodes].map((node, index) => [getNodeKey(node, index), node]));
  const nodes = flattenChildren(children).map((child, index) => {
    const target = child instanceof Node ? child : new Text(child);
    const node = unusedNodes.get(getNodeKey(target, index));
    unusedNodes.delete(getNodeKey(target, index));
    return node && node !== target ? patchNode(node, target) : target;
  });
  for (const node of unusedNodes.values()) node.remove();
  // Moving an element removes its focus, so the focused element stays and its siblings move.
  nodes.reduceRight((next, node) => {
    const isInPosition =
      node.parentNode === parent && (node.nextSibling === next || node.contains(document.activeElement));
    return isInPosition ? node : parent.insertBefore(node, next);
  }, null);
}
