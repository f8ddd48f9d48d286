// The images that go with the next message: chosen, pasted or dropped.

import { announce, createProblem, h, iconButton } from "./dom.js";

// Every turn sends the chat's images again, and the server takes 16 MiB, so large ones are made smaller.
const AS_IT_IS = { types: ["image/png", "image/jpeg", "image/webp", "image/gif"], bytes: 2 ** 20 };
const LONGEST_SIDE = 2048;

export const thumbnail = (image) => h("img", { src: image.url, alt: image.name });

/** `allowed()` says whether the chosen model may read images. `changed` gets them when the user adds or removes one. */
export function createAttachments(allowed, changed) {
  let images = [];
  let reading = Promise.resolve();
  const list = h("div", { class: "thumbnails" });
  const { element: problem, say: complain } = createProblem();
  const chooser = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true, onchange });
  const button = iconButton("image", "Attach images", () => chooser.click());

  function onchange() {
    add([...chooser.files]);
    chooser.value = "";
  }

  function change(now) {
    show(now);
    changed(now);
  }

  function show(now) {
    images = now;
    function remove(image) {
      complain("");
      change(images.filter((each) => each !== image));
    }
    list.replaceChildren(...images.map((image) => h("div", {}, thumbnail(image), iconButton("close", `Remove ${image.name}`, () => remove(image)))));
  }

  function add(files) {
    complain(allowed() ? "" : "This model reads only text.");
    for (const file of allowed() ? files : []) {
      reading = reading.then(() => dataUrl(file)).then(
        (url) => {
          change([...images, { name: file.name, url }]);
          announce(`Attached ${file.name}`);
        },
        () => complain(`${file.name} is not an image that this browser can read.`),
      );
    }
  }

  /** For a paste or a drop. Cells copied from a spreadsheet come as text and as a picture, and are left as text. */
  function receive(event) {
    const data = event.clipboardData ?? event.dataTransfer;
    if (!data.files.length || (event.clipboardData?.types.includes("text/html") && data.getData("text/plain"))) return;
    event.preventDefault();
    add([...data.files]);
  }

  return { element: h("div", { class: "attachments" }, list, problem, chooser), button, receive, show, complain, whenRead: () => reading };
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (AS_IT_IS.types.includes(file.type) && file.size <= AS_IT_IS.bytes) {
    return new Promise((resolve, onerror) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = h("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}
