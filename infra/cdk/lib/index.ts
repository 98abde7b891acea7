export { Offramp } from "./offramp";
export type { AttachOptions, Network, OfframpProps, Webhook } from "./props";
