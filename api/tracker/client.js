/** The browser client of the tracker. No method rejects, and no response changes the device id. */

const ROUTES_URL = new URL("api/user-activity/sessions/", import.meta.url);
const STORAGE_KEY = "anonymousId";
const HEARTBEAT_INTERVAL_MS = 30_000;
const REQUEST_TIMEOUT_MS = 5_000;

/** @type {string | undefined} The device id of this page, which is also used while storage is blocked. */
let pageAnonymousId;

/**
 * @typedef {object} TrackerOptions
 * @property {() => string | null | undefined | Promise<string | null | undefined>} [getAccessToken]
 *   Returns the signed-in user's access token, or null for a guest. It is called before each request.
 */

/**
 * A method that returns `Promise<boolean>` resolves to whether the tracker accepted the request.
 *
 * @typedef {object} Tracker
 * @property {string} anonymousId The device id. Send it to the identity and favorites services too.
 * @property {() => Promise<boolean>} startSession Call it when a page loads.
 * @property {(propertyObjectId: string) => Promise<() => void>} trackView
 *   Opens a view and sends heartbeats while the page is visible. Resolves to a function that stops them.
 * @property {() => Promise<boolean>} linkSession Call it directly after a sign-in, and at no other time.
 * @property {() => Promise<boolean>} signOut Call it before the site discards the token. It stops all heartbeats.
 */

/**
 * @param {TrackerOptions} [options]
 * @returns {Tracker}
 */
export function createTracker({getAccessToken = () => null} = {}) {
  /** @type {Set<() => void>} */
  const heartbeatStoppers = new Set();

  /**
   * @param {string} route
   * @param {Record<string, string>} [body]
   * @returns {Promise<boolean>}
   */
  async function sendRequest(route, body = {}) {
    try {
      const accessToken = await getAccessToken();
      const response = await fetch(new URL(route, ROUTES_URL), {
        method: "POST",
        headers: {
          "Content-Type": "application/json",
          "X-Anonymous-Id": getAnonymousId(),
          ...(accessToken && {Authorization: `Bearer ${accessToken}`}),
        },
        body: JSON.stringify(body),
        keepalive: true, // The request completes even if the page navigates away, as it does after a sign-out.
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
      });
      return response.ok;
    } catch {
      return false;
    }
  }

  /** @param {string} propertyObjectId */
  async function trackView(propertyObjectId) {
    const view = {ViewId: generateUuid(), PropertyObjectId: propertyObjectId};
    let isOpen = false;
    // Opening is repeated until it succeeds, because it fails while the token is loading or the tracker is unavailable.
    async function reportActivity() {
      if (isOpen) {
        await sendRequest("heartbeat", {ViewId: view.ViewId});
      } else {
        isOpen = await sendRequest("track", view);
      }
    }
    const timer = setInterval(() => document.hidden || reportActivity(), HEARTBEAT_INTERVAL_MS);
    function stopHeartbeat() {
      clearInterval(timer);
      heartbeatStoppers.delete(stopHeartbeat);
    }
    heartbeatStoppers.add(stopHeartbeat);
    await reportActivity();
    return stopHeartbeat;
  }

  function signOut() {
    heartbeatStoppers.forEach((stopHeartbeat) => stopHeartbeat());
    return sendRequest("sign-out");
  }

  return {
    get anonymousId() {
      return getAnonymousId();
    },
    startSession: () => sendRequest("start"),
    trackView,
    linkSession: () => sendRequest("link"),
    signOut,
  };
}

/** Storage is read on every call, so that all windows agree. If the site clears it, this page's id is stored again. */
function getAnonymousId() {
  pageAnonymousId ??= generateUuid();
  try {
    pageAnonymousId = localStorage.getItem(STORAGE_KEY) || pageAnonymousId;
    localStorage.setItem(STORAGE_KEY, pageAnonymousId);
  } catch {
    // Storage is blocked or full.
  }
  return pageAnonymousId;
}

/** Returns a version 4 UUID. `crypto.randomUUID` is not used, because it exists only in secure contexts. */
function generateUuid() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40; // Version 4.
  bytes[8] = (bytes[8] & 0x3f) | 0x80; // The RFC 9562 variant.
  const digits = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
  return digits.replace(/(.{8})(.{4})(.{4})(.{4})(.{12})/, "$1-$2-$3-$4-$5");
}
