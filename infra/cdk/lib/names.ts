/** The tag that marks a group or an instance as managed. Its value is the cluster's name. */
export const MANAGED_TAG = "offramp/managed";
export const TERMINATE_HOOK = "offramp-terminate";
export const LAUNCH_HOOK = "offramp-launch";
export const DEFAULT_HOOKS: readonly string[] = [TERMINATE_HOOK, LAUNCH_HOOK];
/** `offramp manifest` binds this group to its RBAC. */
export const KUBERNETES_GROUP = "offramp";
