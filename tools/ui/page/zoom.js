// The range of steps that all charts show.
import { state, update } from "./address.js";
import { $ } from "./parts.js";

let dragging = false;

// Drawing a chart anew would end a drag across it.
export const isDragging = () => dragging;
$("#charts").onpointerdown = $("#layer-map").onpointerdown = () => (dragging = true);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (dragging = false));

export function zoom() {
  const [first, last] = [state.first, state.last].map(parseFloat);
  return first < last ? { first, last } : null;
}

export function zoomTo(range) {
  const [first = "", last = ""] = range?.map((step) => `${Number(step.toFixed(1))}`) ?? [];
  update({ first, last }, { remember: true });
}
