package main

import (
	"maps"
	"slices"

	"github.com/awslabs/operatorpkg/status"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
)

// EC2NodeClass has the fields of ec2nodeclasses.yaml. No controller writes its status: a test does.
type EC2NodeClass struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Tags map[string]string `json:"tags,omitempty"`
	} `json:"spec"`
	Status struct {
		AMIs       []ami              `json:"amis,omitempty"`
		Conditions []status.Condition `json:"conditions,omitempty"`
	} `json:"status"`
}

type ami struct {
	ID string `json:"id"`
}

type EC2NodeClassList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []EC2NodeClass `json:"items"`
}

// Karpenter looks kinds up in client-go's scheme.
func init() {
	version := schema.GroupVersion{Group: "karpenter.k8s.aws", Version: "v1"}
	scheme.Scheme.AddKnownTypes(version, &EC2NodeClass{}, &EC2NodeClassList{})
	metav1.AddToGroupVersion(scheme.Scheme, version)
}

func (c *EC2NodeClass) GetConditions() []status.Condition { return c.Status.Conditions }

func (c *EC2NodeClass) SetConditions(conditions []status.Condition) { c.Status.Conditions = conditions }

func (c *EC2NodeClass) StatusConditions(options ...status.ForOption) status.ConditionSet {
	return status.NewReadyConditions().For(c, options...)
}

func (c *EC2NodeClass) DeepCopyObject() runtime.Object {
	clone := *c
	clone.ObjectMeta = *c.ObjectMeta.DeepCopy()
	clone.Spec.Tags = maps.Clone(c.Spec.Tags)
	clone.Status.AMIs = slices.Clone(c.Status.AMIs)
	clone.Status.Conditions = slices.Clone(c.Status.Conditions)
	return &clone
}

func (l *EC2NodeClassList) DeepCopyObject() runtime.Object {
	clone := EC2NodeClassList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy()}
	for i := range l.Items {
		clone.Items = append(clone.Items, *l.Items[i].DeepCopyObject().(*EC2NodeClass))
	}
	return &clone
}
