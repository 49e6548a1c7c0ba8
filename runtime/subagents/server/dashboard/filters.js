// Forms that narrow a list. Each field is kept in the address, under its name.

import { go } from "./address.js";

const TYPING_MS = 200;

// Gives a function that sets the form's fields from an address.
export function keepInAddress(form) {
  let typing = null;
  const apply = () => {
    clearTimeout(typing);
    typing = null;
    // A new filter starts from the first page. If the view was left meanwhile, nothing is applied.
    if (form.offsetParent) go({ ...Object.fromEntries(new FormData(form)), before: null, start: null }, { replace: true });
  };
  form.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(apply, TYPING_MS);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    apply();
  };
  return (place) => {
    if (!typing) for (const field of form.elements) field.value = place[field.name] ?? "";
  };
}
