# As much of an EC2NodeClass as Offramp and the sandbox's provider read.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ec2nodeclasses.karpenter.k8s.aws
spec:
  group: karpenter.k8s.aws
  scope: Cluster
  names: { kind: EC2NodeClass, plural: ec2nodeclasses }
  versions:
    - name: v1
      served: true
      storage: true
      subresources: { status: {} }
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                tags: { type: object, additionalProperties: { type: string } }
            status:
              type: object
              properties:
                amis:
                  type: array
                  items: { type: object, required: [id], properties: { id: { type: string } } }
                conditions:
                  type: array
                  items: { type: object, x-kubernetes-preserve-unknown-fields: true }
