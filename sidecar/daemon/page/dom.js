// Views build fresh elements, and `update` brings the page in line with them. Text only ever becomes text nodes.

const SVG_TAGS = new Set(["svg", "path"]);

/** An element from "tag.class.class". `key` names it among its siblings, and `onClick` handles its clicks. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const { key, style, onClick, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) element.classList.add(...classes);
  if (key !== undefined) element.dataset.key = key;
  if (onClick) element.onclick = onClick;
  Object.assign(element.style, style); // the content security policy forbids the attribute
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...shown(children));
  return element;
}

function shown(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

/** Changes only what differs, so that focus, selection and scroll positions survive. */
export function update(parent, ...children) {
  patchChildren(parent, shown(children));
}

function identity(node) {
  return `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
}

function patchChildren(parent, wanted) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    const name = identity(node);
    if (!unused.has(name)) unused.set(name, []);
    unused.get(name).push(node);
  }
  const kept = wanted.map((fresh) => {
    const live = unused.get(identity(fresh))?.shift();
    if (live) patch(live, fresh);
    return live ?? fresh;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(live, fresh) {
  if (live.nodeType === Node.TEXT_NODE) {
    if (live.data !== fresh.data) live.data = fresh.data;
    return;
  }
  for (const name of new Set([...live.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === live.getAttribute(name)) continue;
    if (value === null) live.removeAttribute(name);
    else if (name === "style") live.style.cssText = fresh.style.cssText;
    else live.setAttribute(name, value);
  }
  live.onclick = fresh.onclick;
  patchChildren(live, [...fresh.childNodes]);
}
