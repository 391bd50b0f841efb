// Updates an element to match a newer version of it, and keeps what the user has entered or opened.

const FIELD_SELECTOR = "textarea, input:not([type=hidden])";

export function hasUnsavedNote(node) {
  return [...(node.querySelectorAll?.("textarea") ?? [])].some((field) => field.value);
}

// With `resetInputs`, an input takes its new value even if it was edited. A note never does.
export function morphElement(element, updated, resetInputs) {
  // An element loses the focus when it moves.
  const focusedElement = document.activeElement;
  updateNode(element, updated, resetInputs);
  if (focusedElement !== document.activeElement) focusedElement.focus({ preventScroll: true });
}

function updateNode(node, updated, resetInputs) {
  if (node.matches?.(FIELD_SELECTOR)) {
    const isInUse = node === document.activeElement || node.value !== node.defaultValue;
    if (node.matches("textarea") || (isInUse && !resetInputs)) return;
    node.defaultValue = updated.defaultValue;
    if (node.value !== updated.value) node.value = updated.value;
  }
  if (!resetInputs && node.isEqualNode(updated)) return;
  if (!(node instanceof Element)) {
    if (node.nodeValue !== updated.nodeValue) node.nodeValue = updated.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  updateChildren(node, updated, resetInputs);
}

// Children are paired by tag and id, and then in document order.
function updateChildren(parent, updatedParent, resetInputs) {
  const getKey = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unpaired = Map.groupBy(parent.childNodes, getKey);
  const pairs = [...updatedParent.childNodes].map((node) => [unpaired.get(getKey(node))?.shift(), node]);
  // A form that the server has removed stays while it holds a note.
  for (const node of [...unpaired.values()].flat()) if (!hasUnsavedNote(node)) node.remove();
  const pairedElements = new Set(pairs.map(([node]) => node).filter((node) => node instanceof Element));
  let cursor = parent.firstChild;
  for (const [node, updated] of pairs) {
    if (node) updateNode(node, updated, resetInputs);
    // Moving an element would close its picker and reset its scroll position, so text moves instead.
    if (pairedElements.delete(node)) {
      while (cursor !== node && !pairedElements.has(cursor)) cursor = cursor.nextSibling;
    }
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node ?? updated, cursor);
  }
}
