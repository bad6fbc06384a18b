// Makes an element's content match new HTML, but keeps the nodes that stay, and so the focus, the caret and open folds.
function morph(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  morphChildren(element, template.content);
}

function morphChildren(parent, fresh) {
  const unused = [...parent.childNodes];
  const wanted = [...fresh.childNodes].map((node) => {
    const place = unused.findIndex((old) => old.nodeName === node.nodeName && old.id === node.id);
    return place < 0 ? node : morphNode(unused.splice(place, 1)[0], node);
  });
  for (const node of unused) node.remove();
  wanted.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function morphNode(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType !== Node.ELEMENT_NODE) return Object.assign(old, { nodeValue: fresh.nodeValue });
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  // A fold opens when the server first says that it matters. After that it is the person's.
  if (fresh.hasAttribute("data-matters") && !old.hasAttribute("data-matters")) old.open = true;
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
  return old;
}
