// The operator's token. It is kept for this tab alone, and goes only into a header: a cookie would go along with
// another site's requests too.

/** @typedef {{name: string | null, role: "read" | "order"}} Holder */
/** @typedef {{token: string, holder: Holder} | null} Session */

const KEY = `clm token ${location.pathname}`;

/** @type {Session} */
let session = JSON.parse(sessionStorage.getItem(KEY) ?? "null");

export function holder() {
  return session?.holder;
}

/** @param {Session} next */
export function keep(next) {
  session = next;
  if (next) sessionStorage.setItem(KEY, JSON.stringify(next));
  else sessionStorage.removeItem(KEY);
}

/** @returns {Record<string, string>} */
export function authorization(token = session?.token) {
  return token ? { authorization: `Bearer ${token}` } : {};
}
