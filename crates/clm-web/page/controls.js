// The buttons that sign in and give orders. An order names the release that was on show, whatever has come since.

import { get, post } from "./api.js";
import { ask, field } from "./dialog.js";
import { h } from "./dom.js";
import { holder, keep } from "./token.js";
import { revision } from "./widgets.js";

/** @typedef {"approve" | "halt" | "resume" | "rollback"} Command */

/** @type {Record<Command, {verb: string, effect: string}>} */
const ORDERS = {
  approve: { verb: "Approve", effect: "Its clusters are then updated to it, within their windows." },
  halt: { verb: "Halt", effect: "It stops in every stage, and later releases with its change stay in the first." },
  resume: { verb: "Resume", effect: "It rolls out again. If you name a fix, it stays halted and the fix goes on." },
  rollback: { verb: "Roll back", effect: "It is halted, and the stage goes back to its last good release." },
};

export function account() {
  const who = holder();
  if (!who) return h("button", { type: "button", "data-command": "sign-in" }, "Sign in");
  return [
    who.name && h("span", { class: "vital" }, who.name),
    h("button", { type: "button", "data-command": "sign-out" }, "Sign out"),
  ];
}

/**
 * Only for a token that can give orders.
 * @param {([Command, string | null | undefined | false, string?])[]} offers Each with its release and its stage.
 */
export function orderButtons(offers) {
  const buttons = offers.filter(([, release]) => release).map(([command, release, stage]) =>
    h("button", { key: command, type: "button", "data-command": command, "data-release": release, "data-stage": stage },
      ORDERS[command].verb));
  return holder()?.role === "order" && buttons.length > 0 && h("div", { key: "actions", class: "actions" }, buttons);
}

/**
 * @param {Command} command
 * @param {DOMStringMap} subject
 * @param {() => void} onChange
 */
function confirmOrder(command, { release = "", stage }, onChange) {
  const { verb, effect } = ORDERS[command];
  ask({
    title: `${verb} this release${stage ? ` in ${stage}` : ""}?`,
    verb,
    content: [
      h("p", {}, revision(release)),
      h("p", { class: "faint" }, effect),
      field("Reason", { name: "reason", required: true, maxlength: 500 }),
      command === "resume" && field("Fixed by (optional)", { name: "fix", minlength: 7 }),
      !holder()?.name && field("Your name", { name: "by", required: true, maxlength: 500 }),
    ],
    async act({ reason, fix, by }) {
      const order = await post(`orders/${command}`, { revision: release, stage, reason, by, fixed_by: fix || undefined });
      onChange();
      return order.held_by && `Some clusters cannot go back yet: ${order.held_by.join("; ")}`;
    },
  });
}

/** @param {() => void} onChange */
function signIn(onChange) {
  ask({
    title: "Sign in",
    verb: "Sign in",
    content: [
      h("p", { class: "faint" }, "Give a token from the controller's --api-token-file. It is kept until you close this tab."),
      field("Token", { name: "token", type: "password", required: true, pattern: "\\s*[!-~]+\\s*" }),
    ],
    async act({ token }) {
      keep({ token, holder: await get("token", token) });
      onChange();
    },
  });
}

/** @param {() => void} onChange */
export function listen(onChange) {
  addEventListener("click", ({ target }) => {
    const subject = target instanceof HTMLButtonElement ? target.dataset : {};
    if (subject.command === "sign-in") {
      signIn(onChange);
    } else if (subject.command === "sign-out") {
      keep(null);
      location.reload();
    } else if (subject.command) {
      confirmOrder(/** @type {Command} */ (subject.command), subject, onChange);
    }
  });
}
