// Asks before something is done, and shows why it could not be.

import { Fault } from "./api.js";
import { byId, h, render } from "./dom.js";

/** @import {Child} from "./dom.js" */

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {Child[]} content
 * @property {string} verb On the button that confirms.
 * @property {(fields: Record<string, string>) => Promise<string | void>} act Gives what there is still to say.
 */

/**
 * @param {string} label
 * @param {import("./dom.js").Attributes} attributes
 */
export function field(label, attributes) {
  return h("label", {}, label, h("input", { autocomplete: "off", ...attributes }));
}

/** @param {Question} question */
export function ask({ title, content, verb, act }) {
  const dialog = document.createElement("dialog");
  const form = dialog.appendChild(document.createElement("form"));
  const cancel = (/** @type {string} */ label) => h("button", { type: "button", "data-close": "yes" }, label);
  const draw = ({ isBusy = false, problem = "" }) => render(form,
    h("h2", {}, title),
    content,
    h("p", { key: "problem", class: "problem bad", role: "alert" }, problem),
    h("div", { class: "actions" }, cancel("Cancel"), h("button", { class: "primary", disabled: isBusy }, verb)));

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const fields = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));
    draw({ isBusy: true });
    try {
      const remark = await act(fields);
      if (!remark) return dialog.close();
      render(form, h("h2", {}, "The order is stored"), h("p", {}, remark), h("div", { class: "actions" }, cancel("Close")));
    } catch (error) {
      if (!(error instanceof Fault)) throw error;
      const doubt = `${error.headline} Look at the page before you try again, since the request may have arrived.`;
      draw({ problem: error.status ? error.message : doubt });
    }
  });
  form.addEventListener("click", ({ target }) => target instanceof HTMLElement && target.dataset.close && dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  dialog.setAttribute("aria-label", title);
  draw({});
  byId("app").append(dialog);
  dialog.showModal();
}
